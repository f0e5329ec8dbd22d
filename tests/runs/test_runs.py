"""The run folder: loading it, scoring it, asking it, and starting from it."""

import io
import json
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import timm
import torch
from pictures import COLORS, QUICK, make_classes, noisy, weights
from PIL import Image
from safetensors.torch import save_file

import trickbag
from trickbag import InputError


@pytest.fixture
def red():
    return noisy(COLORS["red"], np.random.default_rng(7))


def test_timm_loads_the_folder_and_its_transform_gives_our_probabilities(trained, red):
    model = timm.create_model(f"local-dir:{trained.path}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    logits = model(transform(Image.fromarray(red))[None])
    (ours,) = trickbag.load(trained.path).predict(red)
    assert model.pretrained_cfg["label_names"] == ["blue", "green", "red"]
    expected = (logits / trained.metadata.temperature).softmax(1)[0].tolist()
    assert list(ours["probabilities"].values()) == pytest.approx(expected, abs=1e-4)


def test_timm_loads_a_network_built_for_another_size(train):
    run = train(model="test_vit", size="32x48")
    x = torch.randn(1, 3, 32, 48)
    torch.testing.assert_close(timm.create_model(f"local-dir:{run.path}", pretrained=True).eval()(x), run.model(x))


@pytest.mark.parametrize(
    "options",
    [{}, {"model": "test_resnet"}, {"model": "test_resnet", "small_stem": False, "reparam": "acnet"}],
    ids=["our network", "small stem", "branches"],
)
def test_timm_refuses_any_other_network_and_we_load_it(train, options):
    run = train(**options)
    with pytest.raises(RuntimeError, match="Unknown model"):
        timm.create_model(f"local-dir:{run.path}", pretrained=True)
    x = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(trickbag.load(run.path, device="cpu").model(x), run.model(x))


def test_each_stored_file_carries_a_version(trained):
    only_for_people = {trained.path / "report.html", trained.path / "predictions.csv"}
    for path in set(trained.path.iterdir()) - only_for_people:
        assert b"format_version" in path.read_bytes().replace(b"format-version", b"format_version"), path.name


def test_paths_pil_images_and_arrays_give_the_same_upright_answer(train, red, tmp_path):
    run = train(size="16x24", resize="pad")
    red[:8] = 0
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(red)).save(path := tmp_path / "turned.png", exif=exif)
    results = trickbag.load(run.path).predict([path, Image.open(path), red, red / 255])
    assert [result["path"] for result in results] == [str(path), None, None, None]
    for result in results:
        assert result["probabilities"] == pytest.approx(results[2]["probabilities"], abs=1e-6)
        assert result["probability"] == result["probabilities"][result["label"]]


@pytest.mark.parametrize(("given", "kind"), [(b"\xff\xd8", "bytes"), (io.BytesIO(b"a"), "BytesIO"), (None, "NoneType")])
def test_what_is_not_an_image_is_refused_by_its_own_type(trained, given, kind):
    with pytest.raises(InputError, match=f"not {kind}"):
        trained.predict(given)


def test_an_unreadable_file_is_an_error_by_itself_and_skipped_in_a_folder(trained, tmp_path, capfd):
    folder = make_classes(tmp_path, {"red": 2}) / "red"
    (folder / "broken.jpg").write_text("no")
    assert [row["label"] for row in trained.predict(folder)] == ["red", "red"]
    assert "broken.jpg" in capfd.readouterr().err
    with pytest.raises(InputError, match=r"broken\.jpg"):
        trained.predict(sorted(folder.iterdir()))


def test_eval_scores_the_split_that_fits_and_counts_what_was_trained_on(trained, shapes):
    def counts(data, **options):
        result = trickbag.evaluate(trained.path, data, **options)
        return result["images"], result["trained_on"]

    assert counts(shapes) == counts(shapes / "val") == (18, 0)
    assert counts(shapes, split="train") == counts(shapes / "train") == (48, 48)
    assert counts(shapes, split="all") == (66, 48)
    assert trickbag.evaluate(trained, shapes)["top1"] == trained.metrics["top1"] == 100
    with pytest.raises(InputError, match="test split"):
        counts(shapes, split="test")


def test_eval_knows_the_runs_own_unsplit_data_after_a_move(train, tmp_path):
    run = train(make_classes(tmp_path / "here", {"blue": 10, "red": 10}))
    moved = (tmp_path / "here").rename(tmp_path / "there")
    result = trickbag.evaluate(run, moved)
    assert (result["images"], result["trained_on"], result["top1"]) == (4, 0, run.metrics["top1"])


def test_eval_scores_all_of_other_data_with_the_same_file_names(train, tmp_path):
    run = train(make_classes(tmp_path / "own", {"blue": 10, "red": 10}))
    result = trickbag.evaluate(run, make_classes(tmp_path / "other", {"blue": 10, "red": 10}, seed=1))
    assert (result["images"], result["trained_on"]) == (20, 0)


def test_eval_maps_classes_by_name_and_names_a_stranger(trained, tmp_path):
    assert trickbag.evaluate(trained, make_classes(tmp_path / "a", {"green": 2, "red": 2}, seed=5))["top1"] == 100
    with pytest.raises(InputError, match="yellow"):
        trickbag.evaluate(trained, make_classes(tmp_path / "b", {"red": 1, "yellow": 1}))


@pytest.mark.parametrize("through", ["model", "weights"])
def test_a_new_run_keeps_head_rows_by_class_name(train, trained, tmp_path, through):
    data = make_classes(tmp_path / "data", {"aqua": 4, "red": 4, "blue": 4}, seed=5)
    lone_file = shutil.copy(trained.path / "model.safetensors", tmp_path)
    start = {"model": trained.path} if through == "model" else {"model": None, "weights": lone_file}
    old, new = weights(trained), weights(train(data, pretrained=None, lr=1e-12, **start))
    for key in ("fc.weight", "fc.bias"):
        torch.testing.assert_close(new[key][[1, 2]], old[key][[0, 2]])
    torch.testing.assert_close(new["layer2.0.conv1.weight"], old["layer2.0.conv1.weight"])


def test_new_data_is_not_validated_on_what_the_starting_run_has_learnt(train, tmp_path):
    data = make_classes(tmp_path / "data", {"blue": 20, "red": 20})
    first = train(data)
    second = train(data, model=first.path, pretrained=None, val_fraction=0.3)
    assert (second.metrics["trained_on"], second.split["val"]) == (0, first.split["val"])


def test_one_new_class_does_not_become_the_whole_validation_split(train, trained, shapes, tmp_path):
    data = make_classes(shutil.copytree(shapes / "train", tmp_path / "data"), {"yellow": 5}, seed=3)
    assert set(train(data, model=trained.path, pretrained=None).split["val"].values()) == set(COLORS)


def test_what_the_starting_run_trained_on_counts_as_trained_on(train, trained, shapes, capfd):
    run = train(shapes / "train", model=trained.path, pretrained=None)
    assert run.metrics["trained_on"] == run.metrics["images"]
    assert "will be too high" in capfd.readouterr().err


def test_a_run_with_branches_can_start_another(train):
    first = train(reparam="repvgg")
    second = train(model=first.path, pretrained=None)
    assert (second.recipe.reparam, second.recipe.small_stem) == ("repvgg", True)
    with pytest.raises(InputError, match="own branches"):
        train(model=first.path, pretrained=None, reparam="acnet")


def test_weights_that_do_not_fit_are_refused(train, trained, foreign_weights, tmp_path):
    with pytest.raises(InputError, match="Name it with --model"):
        train(model=None, weights=foreign_weights, pretrained=None)
    with pytest.raises(InputError, match="does not fit sprint16"):
        train(weights=foreign_weights, pretrained=None)
    fused = {key: tensor.contiguous() for key, tensor in trained.fused().state_dict().items()}
    save_file(fused, tmp_path / "fused.safetensors")
    with pytest.raises(InputError, match="fused model cannot be trained"):
        train(model="test_resnet", weights=tmp_path / "fused.safetensors", pretrained=None)


def test_an_existing_run_is_never_overwritten(trained, shapes, tmp_path, monkeypatch):
    before = {path: path.read_bytes() for path in trained.path.iterdir()}
    with pytest.raises(InputError, match="never overwritten"):
        trickbag.train(shapes, out=trained.path, **QUICK)
    assert {path: path.read_bytes() for path in trained.path.iterdir()} == before
    monkeypatch.chdir(tmp_path)
    assert [trickbag.train(shapes, **QUICK).path.name for _ in range(2)] == [shapes.name, f"{shapes.name}-2"]


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_damaged_file_is_named(trained, tmp_path, name):
    copy = shutil.copytree(trained.path, tmp_path / "run")
    (copy / name).write_bytes((copy / name).read_bytes()[:100])
    with pytest.raises(InputError, match=name):
        trickbag.load(copy)


def test_a_newer_format_asks_for_an_upgrade(trained, tmp_path):
    copy = shutil.copytree(trained.path, tmp_path / "run")
    config = json.loads((copy / "config.json").read_text())
    config["trickbag"]["format_version"] = 99
    (copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="Upgrade"):
        trickbag.load(copy)


def test_progress_never_goes_back(trained, monkeypatch):
    shown = []
    monkeypatch.setattr("trickbag.inference.predictor.progress", lambda _: nullcontext(shown.append))
    monkeypatch.setattr(trained, "pixels_per_batch", 4 * 16 * 16)
    trained.predict([np.zeros((8, 8), np.uint8)] * 10)
    assert shown == [0.4, 0.8, 1]
