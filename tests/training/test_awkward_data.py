"""Data as people have it, through a whole run."""

import shutil

import numpy as np
import pytest
from pictures import COLORS, make_classes, noisy, same_weights, save
from PIL import Image

import trickbag
from trickbag import InputError


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_a_validation_split_with_fewer_classes_is_mapped_by_name(train, root):
    make_classes(root / "train", {"blue": 12, "green": 12, "red": 12})
    make_classes(root / "val", {"green": 4, "red": 4}, seed=1)
    metrics = train(root, epochs=5).metrics
    assert (metrics["classes"], metrics["top1"]) == (["blue", "green", "red"], 100)


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_class_that_train_lacks_is_named(train, root, split):
    make_classes(root / "train", {"blue": 3, "red": 3})
    make_classes(root / split, {"red": 1, "yellow": 1}, seed=1)
    with pytest.raises(InputError, match=f"{split} but not in train: the class yellow"):
        train(root)


def test_unreadable_files_are_named_left_out_and_counted(train, root, rng, capfd):
    make_classes(root / "train", {"blue": 4, "red": 4})
    make_classes(root / "val", {"blue": 2, "red": 2}, seed=1)
    clean = train(root)
    cut = save(noisy(COLORS["red"], rng, (64, 64)), root / "train/red/cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-400])
    (root / "val/blue/empty.png").touch()
    capfd.readouterr()
    run = train(root)
    before_training = capfd.readouterr().err.partition("Plan:")[0]
    assert "cut.jpg" in before_training
    assert "empty.png" in before_training
    assert (run.metrics["unreadable"], run.metrics["images"]) == (2, 4)
    assert same_weights(run, clean)


def test_a_picture_in_train_and_val_leaves_train(train, root):
    make_classes(root / "train", {"blue": 4, "red": 4})
    make_classes(root / "val", {"blue": 2, "red": 2}, seed=1)
    Image.open(root / "val/red/0.png").save(root / "train/red/copy.bmp")
    metrics = train(root).metrics
    assert [metrics[key] for key in ("leaked", "train_images", "images", "trained_on")] == [1, 8, 4, 0]


def test_the_split_is_saved_stratified_and_the_same_for_every_seed_and_size(train, root):
    make_classes(root, {"blue": 20, "red": 10})
    first, second = train(root, seed=1).split, train(root, seed=2, size=12).split
    assert first["val"] == second["val"]
    assert sorted(first["val"].values()) == ["blue"] * 4 + ["red"] * 2
    assert not first["val"].keys() & first["train"].keys()


@pytest.mark.parametrize("is_readable", [True, False])
def test_one_spoilt_picture_does_not_make_eval_score_the_training_images(train, root, rng, is_readable):
    run = train(make_classes(root, {"blue": 10, "red": 10}))
    spoilt = save(noisy(COLORS["red"], rng), root / next(iter(run.split["val"])))
    if not is_readable:
        spoilt.write_text("")
    scored = trickbag.evaluate(run, root)
    assert (scored["split"], scored["images"], scored["trained_on"]) == ("val", 3, 0)


def test_eval_of_a_runs_own_data_opens_only_the_held_out_files(train, root):
    run = train(make_classes(root, {"blue": 10, "red": 10}))
    for name in run.split["train"]:
        (root / name).write_text("")
    scored = trickbag.evaluate(run, root)
    assert (scored["images"], scored["unreadable"], scored["top1"]) == (4, 0, run.metrics["top1"])


def test_groups_and_copies_stay_on_one_side(train, root):
    make_classes(root, {"blue": 12, "red": 12})
    rows = [f"{label}/{n}.png,{label},patient{n // 2}" for label in ("blue", "red") for n in range(12)]
    (root / "labels.csv").write_text("\n".join(["path,label,group", *rows]))
    split = train(root / "labels.csv").split
    sides = [{int(path.split("/")[1][:-4]) // 2 for path in split[name]} for name in ("train", "val")]
    assert sides[1]
    assert not sides[0] & sides[1]


def test_the_test_split_is_scored_and_decides_nothing(train, root):
    make_classes(root / "train", {"blue": 15, "red": 15})
    without = train(root, epochs=8)
    make_classes(root / "test", {"blue": 2, "red": 2}, seed=1)
    save(noisy(COLORS["blue"], np.random.default_rng(5)), root / "test/red/mislabelled.png")
    run = train(root, epochs=8)
    assert [run.metrics[key] for key in ("top1", "images", "test_top1", "test_images")] == [100, 6, 80, 5]
    assert same_weights(run, without)
    assert run.metadata.temperature == without.metadata.temperature


@pytest.mark.parametrize(("batch_size", "used"), [(128, 5), (4, 4), (3, 3)])
def test_five_images_train_at_any_batch_size_with_mixup(train, root, batch_size, used):
    make_classes(root / "train", {"blue": 3, "red": 2})
    make_classes(root / "val", {"blue": 1}, seed=1)
    run = train(root, batch_size=batch_size, mixup=0.4, epochs=3, small_stem=False)  # The last map is 1x1.
    assert (run.recipe.batch_size, run.metrics["steps"]) == (used, round(15 / used))


def test_one_image_a_class_leaves_nothing_to_validate_on(train, root):
    with pytest.raises(InputError, match="No image is left to validate on"):
        train(make_classes(root, {"blue": 1, "red": 1}))


def test_a_class_outnumbered_fifty_to_one_is_learnt(train, root, rng):
    for split, counts in {"train": (200, 4), "val": (20, 20)}.items():
        for name, color, count in zip(("common", "rare"), ((120, 120, 120), (126, 120, 114)), counts, strict=True):
            for number in range(count):
                save(noisy(color, rng), root / split / name / f"{number}.png")
    assert train(root, epochs=3, batch_size=16).metrics["balanced_accuracy"] >= 90


def test_labels_that_a_flip_or_a_crop_would_destroy(train, root, rng):
    for name, columns in {"left": slice(0, 4), "right": slice(-4, None)}.items():
        for number in range(20):
            pixels = noisy((60, 60, 60), rng, (24, 40))
            pixels[:, columns] = 255
            save(pixels, root / name / f"{number}.png")
    run = train(root, flip=False, crop=False, epochs=5)
    assert run.metrics["top1"] == 100
    assert [row["label"] for row in trickbag.load(run.path).predict(root / "left")] == ["left"] * 20


def test_deep_images_share_one_scale_in_training_and_prediction(train, root, rng):
    # Each scaled to its own range, the two classes would look alike.
    for name, peak in {"dim": 1000, "bright": 4000}.items():
        for number in range(15):
            save(rng.integers(peak // 2, peak, (24, 24)).astype(np.uint16), root / name / f"{number}.png")
    run = trickbag.load(train(root, epochs=15).path)
    assert run.metadata.preprocess.levels == (0, 4095)
    assert {row["label"] for row in run.predict(root / "dim")} == {"dim"}
    assert [row["label"] for row in run.predict([np.full((24, 24), 0.75), np.full((24, 24), 0.2)])] == [
        "bright",
        "dim",
    ]


def test_the_data_folder_is_never_written_to(shapes, tmp_path, monkeypatch):
    root = shutil.copytree(shapes, tmp_path / "photos")
    before = sorted(root.rglob("*"))
    options = {"pretrained": False, "size": 16, "epochs": 1}
    with pytest.raises(InputError, match="never written to"):
        trickbag.train(root, out=root / "run", **options)
    monkeypatch.chdir(root)
    assert trickbag.train(".", **options).path == tmp_path / "runs/photos"
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize(
    ("dtype", "place", "value", "files"),
    [
        ("u2", np.s_[0, 0], 65535, 1),
        ("u2", np.s_[:, 7], 60000, 20),
        ("u2", np.s_[4:9, 4:9], 50000, 1),
        ("u2", np.s_[:6], 65535, 20),
        ("f4", np.s_[:, :10], -9999, 20),
    ],
    ids=["a stuck pixel", "a hot column", "a blotch", "saturation", "no data"],
)
def test_outliers_do_not_crush_deep_images(train, tmp_path, dtype, place, value, files):
    rng = np.random.default_rng(0)
    for number in range(20):
        pixels = rng.integers(300, 1000, (24, 24)).astype(dtype)
        pixels[place] = value if number < files else pixels[place]
        save(pixels, tmp_path / f"data/{'ab'[number % 2]}/{number}.tif")
    assert train(tmp_path / "data").metadata.preprocess.levels == (0, 1023)
