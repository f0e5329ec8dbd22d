"""Detection and segmentation through the commands."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from pictures import noisy, same_weights, save, weights
from PIL import Image
from rectangles import DENSE, make_boxes, make_masks, save_turned, scene, with_palette, write, write_voc
from torchvision.ops import box_iou

import trickbag
from trickbag import InputError
from trickbag.interrupts import Terminated
from trickbag.models.spec import BACKBONE
from trickbag.recipe import OPTIONS
from trickbag.tasks.dense.task import DenseTask


def test_both_learn_and_score_the_same_when_opened_again(detector, boxes, segmenter, masks):
    assert (detector.classes, segmenter.classes) == (["blue", "red"], ["ground", "blue", "red"])
    assert min(row["ap50"] for row in detector.metrics["per_class"].values()) > 80
    assert segmenter.metrics["miou"] > 80
    for run, data, metric in ((detector, boxes, "map"), (segmenter, masks, "miou")):
        assert trickbag.evaluate(run.path, data)[metric] == pytest.approx(run.metrics[metric])
        assert f"val_{metric}" in (run.path / "history.csv").read_text()
        assert (run.path / "report.html").read_text().count('alt="The prediction"') >= 5
        with pytest.raises(RuntimeError, match="Unknown model"):
            timm.create_model(f"local-dir:{run.path}", pretrained=True)
    assert trickbag.evaluate(detector, boxes, split="test")["map"] == pytest.approx(detector.metrics["test_map"])


def test_answers_are_in_the_pixels_of_the_upright_original(detector, segmenter, tmp_path):
    pixels, true_boxes, true_mask = scene(np.random.default_rng(7), shape=(150, 300))
    save_turned(pixels, tmp_path / "turned.png", 6)
    for result in detector.predict([tmp_path / "turned.png", pixels], min_score=0.1):
        assert (result["width"], result["height"]) == (300, 150)
        for name, *corners in true_boxes:
            best = next(box["box"] for box in result["boxes"] if box["label"] == name)
            assert box_iou(torch.tensor([best]), torch.tensor([corners])) > 0.5
    for result in segmenter.predict([tmp_path / "turned.png", Image.fromarray(pixels)]):
        assert (result["mask"] == true_mask).mean() > 0.9


def test_pictures_go_into_new_files_outside_the_data(shell, detector, segmenter, masks, tmp_path):
    photos = shutil.copytree(masks / "val/images", tmp_path / "photos/a").parent
    shutil.copytree(photos / "a", photos / "b")
    mine = write(tmp_path / "out/0.jpg", "mine")
    results = json.loads(shell("predict", segmenter.path, photos, "--out", mine.parent, "--json")[1])
    assert len({result[key] for result in results for key in ("picture", "mask")} - {str(mine)}) == 20
    assert mine.read_text() == "mine"
    assert np.array_equal(Image.open(results[0]["mask"]), segmenter.predict(photos / "a/0.png")[0]["mask"])
    for inside in (photos / "drawn", masks / "drawn"):
        assert "never written to" in shell("predict", segmenter.path, photos, "--out", inside)[2]

    status, lines, _ = shell("predict", detector.path, photos / "a/0.png", "--min-score", 0.1)
    assert (status, {line.split("\t")[1] for line in lines.splitlines()}) == (0, {"blue", "red"})
    assert Image.open(detector.path / "predictions/0.jpg").size == (96, 48)
    assert shell("predict", segmenter.path, photos, "--min-score", 0.1)[0] == 2


@pytest.mark.parametrize(
    "paint",
    [
        lambda mask: Image.fromarray((mask > 0).astype(np.uint8) * 255),
        lambda mask: with_palette(mask * 7, np.zeros((256, 3))),
        lambda mask: Image.fromarray(np.array([(9, 9, 9), (0, 0, 200), (200, 0, 0)], np.uint8)[mask]),
    ],
    ids=["0 and 255", "palette", "colours"],
)
def test_written_masks_are_painted_as_the_training_masks_were(train, tmp_path, paint):
    run = train(make_masks(tmp_path / "data", {"train": 8, "val": 1}, paint=paint, legend=None))
    shutil.copytree(tmp_path / "data/train/images", tmp_path / "again/images")
    run.predict(tmp_path / "again/images", out=tmp_path / "out")
    shutil.copytree(tmp_path / "out", tmp_path / "again/masks", ignore=shutil.ignore_patterns("*.jpg"))
    assert trickbag.evaluate(run, tmp_path / "again")["pixel_accuracy"] == 100


def test_exported_files_agree_with_their_runs_and_need_no_pytorch(shell, detector, segmenter, boxes, tmp_path):
    image, files = boxes / "valid/0.png", [tmp_path / "boxes.onnx", tmp_path / "masks.onnx"]
    for run, file, metric in zip((detector, segmenter), files, ("map", "miou"), strict=True):
        result = json.loads(shell("export", run.path, "--out", file, "--json")[1])
        assert [result[metric], result[f"{metric}_source"]] == pytest.approx([run.metrics[metric]] * 2, abs=0.1)
        assert b"BatchNormalization" not in file.read_bytes()
        views = next(run.metadata.preprocess.read([image])).pixels[None].repeat(3, 0)
        np.testing.assert_allclose(trickbag.load(file).forward(views), run.forward(views), atol=2e-3)
    script = "import sys, trickbag; [trickbag.load(f).predict(sys.argv[1], draw=True) for f in sys.argv[2:]]"
    subprocess.run([sys.executable, "-c", f"{script}; assert 'torch' not in sys.modules", image, *files], check=True)
    assert (tmp_path / "predictions-2/0_mask.png").exists()
    assert "--int8 cannot apply" in shell("export", detector.path, "--int8")[2]


def test_unsplit_voc_with_copies_a_damaged_file_and_empty_images(train, tmp_path):
    rng, root = np.random.default_rng(0), tmp_path / "data"
    for number in range(16):
        pixels, found, _ = scene(rng) if number < 5 else (noisy((99, 99, 99), rng, (40, 40)), [], None)
        for name in (f"{number}", f"copy of {number}"):
            save(pixels, root / f"{name}.png")
            write_voc(root / f"{name}.xml", [("&lt;script>", *box[1:]) for box in found])
    (root / "15.png").write_bytes(b"")
    run = train(root, batch_size=2)
    assert (run.classes, run.metrics["unreadable"], run.recipe.task) == (["<script>"], 1, "detect")
    held, trained = ({name.removeprefix("copy of ") for name in run.split[side]} for side in ("val", "train"))
    assert held.isdisjoint(trained)
    assert run.metrics["boxes"] == 4
    assert (run.path / "history.csv").read_text().splitlines()[1].split(",")[5] == "0"  # No step was skipped.
    assert "<bdi>&lt;script&gt;" in (run.path / "report.html").read_text()


def test_data_that_cannot_give_a_step_or_a_score_is_refused(train, detector, tmp_path):
    with pytest.raises(InputError, match="Only one image is left to train on"):
        train(make_masks(tmp_path / "two", {"train": 2}))
    labels = make_boxes(tmp_path / "crowds", {"train": 8, "val": 1}) / "val/_annotations.coco.json"
    labels.write_text(labels.read_text().replace('"bbox"', '"iscrowd": 1, "bbox"'))
    for command in (train, lambda data: trickbag.evaluate(detector, data)):
        with pytest.raises(InputError, match="no label that is scored"):
            command(tmp_path / "crowds")


def test_other_masks_are_scored_by_their_own_list_of_classes_or_with_a_note(segmenter, tmp_path, capfd):
    turned = {"paint": lambda mask: Image.fromarray(2 - mask), "legend": ("red", "blue", "ground")}
    own = trickbag.evaluate(segmenter, make_masks(tmp_path / "own", {"val": 2}, seed=4, **turned))
    assert "in training" not in capfd.readouterr().err
    bare = trickbag.evaluate(segmenter, make_masks(tmp_path / "bare", {"val": 2}, seed=4, legend=None))
    assert "to mean what they did in training" in capfd.readouterr().err
    assert own["miou"] == bare["miou"] > 70


def test_crops_that_are_all_ignored_keep_the_loss_finite(train, tmp_path):
    root = make_masks(tmp_path / "data", {"train": 8, "val": 1})
    for number in range(1, 8):
        save(np.full((48, 96), 255, np.uint8), root / f"train/masks/{number}.png")
    shutil.copy(root / "val/images/0.png", root / "train/images/7.png")
    run = train(root, batch_size=2, epochs=1)
    row = dict(zip(*(line.split(",") for line in (run.path / "history.csv").read_text().splitlines()[:2]), strict=True))
    assert (row["skipped_steps"], run.metrics["leaked"]) == ("0", 1)
    assert 0 < float(row["loss"]) < 2


@pytest.mark.parametrize("data", ["boxes", "masks"])
def test_a_stopped_run_resumes_exactly_unless_a_label_has_changed(data, request, train, tmp_path, monkeypatch):
    root = shutil.copytree(request.getfixturevalue(data), tmp_path / "data")
    options, batch = {"epochs": 1, "dropout": 0.1}, DenseTask.batch
    whole = train(root, **options)
    with monkeypatch.context() as patch:
        patch.setattr(DenseTask, "batch", lambda *a: (a[1] == 1 and signal.raise_signal(signal.SIGTERM)) or batch(*a))
        with pytest.raises(Terminated):
            trickbag.train(root, out=tmp_path / "run", **DENSE | options)
    if data == "boxes":
        labels = root / "train/_annotations.coco.json"
        labels.write_text(labels.read_text().replace('"category_id": 7', '"category_id": 0', 1))
    else:
        shutil.copy(root / "train/masks/1.png", root / "train/masks/0.png")
    with pytest.raises(InputError, match=r"label or split: train/(images/)?0.png"):
        trickbag.resume(tmp_path / "run")
    run = trickbag.resume(tmp_path / "run", data=request.getfixturevalue(data))
    assert run.metrics["resumed_from_step"] == 2
    assert same_weights(run, whole)
    assert same_weights(trickbag.train(request.getfixturevalue(data), out=tmp_path / "again", recipe=run.path), whole)


def test_any_run_is_a_backbone_and_a_run_of_the_task_trains_further(train, trained, detector, boxes, masks):
    start = {"pretrained": None, "lr": 1e-9, "epochs": 0.2}
    for source, prefix, key in ((trained, "", "conv1.0.weight"), (detector, BACKBONE, "stages.2.branch.0.weight")):
        run = train(masks, backbone=source.path, **start)
        torch.testing.assert_close(weights(run)[BACKBONE + key], weights(source)[prefix + key])
        assert (run.recipe.backbone, run.recipe.model) == (str(source.path), None)
    further = train(boxes, backbone=None, model=detector.path, **start)
    assert further.metrics["map50"] > 70
    with pytest.raises(InputError, match="Start from a classifier"):
        trickbag.train(trained.split["root"], model=detector.path, out=run.path.parent / "refused")


CHANGES = {
    **{"head_width": 8, "small_stem": False, "reparam": "acnet", "init": "he", "size": 64, "resize": "pad"},
    **{"balance": 1, "epochs": 1, "batch_size": 6, "accumulate": 2, "optimizer": "sgd", "lr": 0.1, "momentum": 0.5},
    **{"schedule": "step", "warmup_epochs": 0.4, "weight_decay": 0.5, "bias_decay": True, "ema": False, "seed": 1},
    **{"dropout": 0.3, "stochastic_depth": 0.3, "flip": False, "alternate_flips": False, "crop": False, "shift": 0.2},
    **{"crop_area": 0.9, "color_jitter": 0.2, "pca_noise": 0.1, "random_erasing": 0.9, "start_size": 0.5},
    **{"label_smoothing": 0.1, "precision": "bfloat16", "head_lr": 0.1, "aux_head": False, "ignore": "red"},
    "depth": 3,
}
REFUSALS = {
    **{"mixup": 0.2, "cutmix": 1, "teacher": "run", "temperature": 2, "fit_head": True, "trivial_augment": True},
    **{"whiten": True, "cache_features": True, "crop_fraction": 0.9, "resize": "crop", "val_fraction": 0.5},
    **{"shake_forward": "even", "shake_backward": "even", "shake_level": "batch", "zero_gamma": True, "freeze": 1},
    **{"output_stride": 8, "model": "sprint24", "task": "detect", "group_column": "patient"},
    **{"cached_images": 4, "int8_features": True},
}


def test_every_option_changes_the_weights_or_is_refused(train, boxes, tmp_path):
    root = make_masks(tmp_path / "data", {"train": 8, "val": 1})
    base = {"size": 48, "epochs": 1.5, "winograd": False, "precision": "float32"}
    plain = train(root, **base)
    for option, value in CHANGES.items():
        assert not same_weights(train(root, **base | {option: value}), plain), option
    for option, value in REFUSALS.items():
        with pytest.raises(InputError, match=r"cannot apply|has no boxes"):
            train(root, **{option: value})
    for option, value in {"label_smoothing": 0.1, "compile": True, "output_stride": 16}.items():
        with pytest.raises(InputError, match="cannot apply"):
            train(boxes, **{option: value})
    elsewhere = {"backbone", "weights", "pretrained", "time", "pace", "device", "compile", "winograd"}
    assert OPTIONS.keys() - CHANGES.keys() - REFUSALS.keys() == elsewhere | {
        "validate_every",
        "checkpoint_every",
        "masks",
    }


def test_classification_refuses_the_options_of_a_head(shapes, tmp_path):
    with pytest.raises(InputError, match="--backbone resnet18 cannot apply"):
        trickbag.train(shapes, out=tmp_path, backbone="resnet18")


def test_a_study_compares_backbones(masks, trained, detector, tmp_path):
    options = {name: value for name, value in DENSE.items() if name not in ("backbone", "pretrained")}
    study = trickbag.ablate(masks, vary={"backbone": [trained.path, detector.path]}, seeds=2, out=tmp_path, **options)
    (effect,) = study["effects"]
    assert (study["metric"], effect["name"]) == ("miou", "backbone")
    assert effect["low"] < effect["delta"] < effect["high"]


def test_two_ranks_score_what_one_process_scores_of_their_model(boxes, tmp_path):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in DENSE.items() if name != "pretrained"]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = ["-m", "trickbag", "train", boxes, "--out", tmp_path, "--json", *options, "--epochs=3"]
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    result = json.loads(subprocess.check_output([*launch, *command], env=env, timeout=300))
    assert result["map50"] > 0
    assert trickbag.evaluate(Path(result["run"]), boxes)["map"] == pytest.approx(result["map"], abs=1e-3)


def test_dropout_is_the_same_in_any_part_of_the_batch(train, masks, monkeypatch):
    dropped, dropout = {1: [], 2: []}, trickbag.tricks.dropout
    for parts, seen in dropped.items():
        monkeypatch.setattr(
            trickbag.tricks,
            "dropout",
            lambda x, p, rng, seen=seen: seen.append(dropout(x * 0 + 1, p, rng=rng)) or x * seen[-1],
        )
        train(masks, dropout=0.5, batch_size=4, accumulate=parts, epochs=0.3)
    assert torch.equal(*(torch.cat(seen) > 0 for seen in dropped.values()))
