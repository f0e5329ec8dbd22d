import subprocess
import sys
from pathlib import Path

import pytest

from trickbag.data.readers import read_index
from trickbag.data.scan import find_images
from trickbag.errors import InputError


@pytest.fixture
def make(tmp_path):
    """Create empty files, or folders where a name ends in a slash; the index never opens an image."""

    def make(names, root=tmp_path / "photos"):
        for name in names.split() if isinstance(names, str) else names:
            path = root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.mkdir() if name.endswith("/") else path.touch()
        return root

    return make


def listed(root):
    index = read_index(root)
    return [(Path(s.path).relative_to(index.root).as_posix(), s.label, s.split) for s in index.samples]


def test_class_folders(make):
    root = make("dog/2.JPG dog/1.jpg cat/3.Jpeg cat/indoor/deep/4.HEIC cat/a.txt dog/b.TXT LICENSE")
    assert listed(root) == [
        ("cat/3.Jpeg", "cat", None),
        ("cat/indoor/deep/4.HEIC", "cat", None),
        ("dog/1.jpg", "dog", None),
        ("dog/2.JPG", "dog", None),
    ]
    index = read_index(root)
    assert (index.root, index.name, index.classes) == (root, "photos", ["cat", "dog"])
    assert index.ignored == {".txt": 2, "(no extension)": 1}


@pytest.mark.parametrize("val", ["val", "valid", "Validation"])
def test_splits_share_one_class_list(make, val):
    root = make(f"Train/a/1.png Train/b/1.png {val}/b/1.png {val}/d/1.png test/a/1.png")
    assert {(label, split) for _, label, split in listed(root)} == {
        *[("a", "train"), ("b", "train"), ("b", "val"), ("d", "val"), ("a", "test")]
    }
    assert read_index(root).classes == ["a", "b", "d"]


def test_junk_is_never_a_class_or_an_image_even_under_a_dot_folder(make, tmp_path):
    junk = ".ipynb_checkpoints/1.jpg __MACOSX/a/1.jpg ._1.jpg Thumbs.db @eaDir/1.jpg"
    names = [f"{folder}{name}" for folder in ("", "train/", "train/a/") for name in junk.split()]
    root = make([*names, "train/a/1.jpg"], tmp_path / ".cache" / "photos")
    assert listed(root) == [("train/a/1.jpg", "a", "train")]
    assert read_index(root).ignored == {}


def test_names_compare_after_nfc(make, tmp_path):
    root = make(["train/caf\u00e9/\u00e9 1.jpg", "val/cafe\u0301/1.jpg", "train/猫/1.jpg"], tmp_path / "données")
    assert read_index(root).classes == ["caf\u00e9", "猫"]


@pytest.mark.parametrize(
    ("names", "expected", "noted"),
    [
        ("a/1.jpg", [("a", None)], ""),
        ("test/a/1.jpg", [("a", "test")], ""),
        ("train/a/1.jpg test/1.jpg", [("a", "train")], "no labels"),
        ("train/train/a/1.jpg test/test/1.jpg", [("a", "train")], "no labels"),
        ("bus/1.jpg train/1.jpg", [("bus", None), ("train", None)], "as a class"),
        ("invalid/1.jpg valid/1.jpg", [("invalid", None), ("valid", None)], "as a class"),
        ("train/bus/1.jpg train/train/1.jpg", [("bus", "train"), ("train", "train")], ""),
        ("a/1.jpg b/1.jpg preview.png", [("a", None), ("b", None)], "preview.png"),
        ("a/1.jpg b/1.jpg hamster/", [("a", None), ("b", None)], "hamster"),
        ("a/1.jpg b/1.jpg labels.csv", [("a", None), ("b", None)], "labels.csv"),
        ("a/1.jpg a/metadata.csv b/1.jpg", [("a", None), ("b", None)], "metadata.csv"),
        ("training_set/a/1.jpg test_set/a/1.jpg", [("a", "test"), ("a", "train")], ""),
        ("zip/TrainData/a/1.jpg zip/valset/a/1.jpg", [("a", "train"), ("a", "val")], "zip"),
        ("seg_train/seg_train/a/1.jpg seg_test/seg_test/a/1.jpg", [("a", "test"), ("a", "train")], ""),
        ("train/a/1.jpg test_images/1.jpg", [("a", "train")], "no labels"),
        ("bullet_train/1.jpg test_tube/1.jpg", [("bullet_train", None), ("test_tube", None)], ""),
        ("a/day/1.jpg a/night/1.jpg b/day/1.jpg", [("a", None), ("a", None), ("b", None)], ""),
        ("a/1.jpg b/1.jpg augmented/a/1.jpg augmented/b/1.jpg", [("a", None), ("b", None)], "augmented"),
        ("a/1/1.jpg a/2/1.jpg b/3/1.jpg b/4/1.jpg", [("a", None)] * 2 + [("b", None)] * 2, ""),
        ("dev1/1.jpg dev2/1.jpg", [("dev1", None), ("dev2", None)], ""),
        ("cat_images/1.jpg dog_images/1.jpg a.csv", [("cat_images", None), ("dog_images", None)], "a.csv"),
        ("train/a/1.jpg val/", [("a", "train")], "val"),
        ("zip/a/1.jpg zip/b/1.jpg __MACOSX/zip/a/1.jpg", [("a", None), ("b", None)], "zip"),
        ("zip/zip/train/a/1.jpg zip/zip/val/a/1.jpg", [("a", "train"), ("a", "val")], "zip"),
    ],
)
def test_unusual_layouts(make, capsys, names, expected, noted):
    assert [(label, split) for _, label, split in listed(make(names))] == expected
    assert noted in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a/ b/notes.txt", "holds no images"),
        ("1.jpg 2.jpg", "no labels"),
        ("train/1.jpg test/1.jpg train.csv", "train.csv, give that file"),
        ("train_images/1.jpg test_images/1.jpg train.csv", "train.csv, give that file"),
        ("train/cat.1.jpg test1/1.jpg", "no labels"),
        ("train2017/1.jpg val2017/1.jpg", "no labels"),
        ("cats_train/1.jpg cats_test/1.jpg dogs_train/1.jpg dogs_test/1.jpg", "no labels"),
        ("cat/train_set/1.jpg cat/test_set/1.jpg dog/1.jpg", "splits on top"),
        ("skin_images_part_1/1.jpg skin_images_part_2/2.jpg skin.csv", "labels are in skin.csv"),
        ("images/1.jpg labels.csv", "labels.csv, give that file"),
        ("train/a/1.jpg val/1.jpg", "val have no labels"),
        ("train/a/1.jpg train/b/1.jpg holdout/a/1.jpg", "holdout"),
        ("train/a/1.jpg holdout/a/1.jpg", "holdout"),
        ("cat/1.jpg dog/1.jpg test/1.jpg", "named like splits"),
        ("train/a/1.jpg val/a/1.jpg valid/a/1.jpg", "two folders for the val split"),
        ("train/Cat/1.jpg val/cat/1.jpg", "'Cat' and 'cat'"),
        ("train/07/1.jpg val/7/1.jpg", "'07' and '7'"),
        ("a/train/1.jpg a/test/1.jpg b/train/1.jpg b/test/1.jpg", "splits on top"),
        ("Fold_1/a/1.jpg Fold_1/b/1.jpg Fold_2/a/1.jpg Fold_2/b/1.jpg", "seems to hold classes"),
        ("data/a/1.jpg data/b/1.jpg docs/1.jpg", "seems to hold classes"),
        ("color/a/1.jpg color/b/2.jpg grey/a/1.jpg grey/b/2.jpg", "same sub-folders .a, b.*--task classify"),
        ("train/x40/a/1.jpg train/x40/b/1.jpg train/x100/A/2.jpg train/x100/B/2.jpg", "same sub-folders"),
        ("1.jpg 2.jpg a/1.jpg", "outside any class folder"),
    ],
)
def test_ambiguous_layouts_are_refused(make, names, message):
    with pytest.raises(InputError, match=message):
        read_index(make(names))


@pytest.mark.parametrize(
    ("labels", "is_refused"), [("cat dog cat", True), ("0 0 1", False), ("north south south", False)]
)
def test_a_table_beside_the_folders_may_show_that_they_are_no_classes(make, labels, is_refused):
    root = make("north/1.jpg north/2.jpg south/3.jpg")
    rows = (f"{number};{label}\n" for number, label in enumerate(labels.split(), 1))
    (root / "Labels.CSV").write_text("Our photos\nID;Class\n" + "".join(rows))
    if is_refused:
        with pytest.raises(InputError, match=r"labels are in Labels\.CSV"):
            read_index(root)
    else:
        assert read_index(root).classes == ["north", "south"]


def test_paths_that_are_not_data(make):
    root = make("flowers/a/1.jpg flowers.zip")
    with pytest.raises(InputError, match=r"does not exist. Did you mean .*flowers"):
        read_index(root / "flowerz")
    with pytest.raises(InputError, match="unpack"):
        read_index(root / "flowers.zip")
    with pytest.raises(InputError, match="empty"):
        read_index("")


def test_relative_paths_become_absolute(make, monkeypatch):
    root = make("a/1.jpg")
    monkeypatch.chdir(root / "a")
    index = read_index("..")
    assert (index.name, index.samples[0].path) == ("photos", str(root / "a" / "1.jpg"))
    monkeypatch.chdir(root)
    assert read_index(".") == index


def test_links_are_followed_once_and_never_in_a_loop(make, tmp_path, capsys):
    root, elsewhere = make("a/1.jpg"), make("2.jpg", tmp_path / "elsewhere")
    (root / "b").symlink_to(elsewhere)
    (root / "a" / "again.jpg").symlink_to(root / "a" / "1.jpg")
    (root / "a" / "up").symlink_to(tmp_path)
    (elsewhere / "back").symlink_to(root)
    (root / "a" / "gone.jpg").symlink_to(tmp_path / "nothing")
    assert listed(root) == [("a/1.jpg", "a", None), ("b/2.jpg", "b", None)]
    assert "gone.jpg" in capsys.readouterr().err

    (root / "c").symlink_to(root / "a")
    with pytest.raises(InputError, match="two classes"):
        read_index(root)


def test_metadata_in_each_split_folder(make, capsys):
    root = make("train/1.jpg train/unlisted.jpg validation/sub/2.jpg")
    (root / "train" / "metadata.csv").write_text("file_name,label\n1.jpg,cat\n")
    (root / "validation" / "metadata.csv").write_text("file_name,label\nsub/2.jpg,dog\n")
    assert listed(root) == [("train/1.jpg", "cat", "train"), ("validation/sub/2.jpg", "dog", "val")]
    assert read_index(root).ignored == {}
    assert "unlisted.jpg" in capsys.readouterr().err

    (root / "train" / "metadata.csv").write_text("file_name,label,split\n1.jpg,cat,test\n")
    with pytest.raises(InputError, match=r"line 2.*train folder"):
        read_index(root)


@pytest.mark.parametrize(
    ("first", "second", "splits"),
    [("train", "val", ["train", "val"]), ("bus", "train", [None, None])],
)
def test_metadata_at_the_root(make, first, second, splits):
    root = make(f"{first}/1.jpg {second}/2.jpg")
    (root / "metadata.csv").write_text(f"file_name,label\n{first}/1.jpg,cat\n{second}/2.jpg,dog\n")
    assert listed(root) == [(f"{first}/1.jpg", "cat", splits[0]), (f"{second}/2.jpg", "dog", splits[1])]
    assert read_index(root / "metadata.csv") == read_index(root)


def test_find_images_keeps_the_given_spelling(make, monkeypatch):
    monkeypatch.chdir(make("a/1.jpg a/._1.jpg a/b/2.PNG a/notes.txt scan empty/"))
    assert find_images(["./a", "scan", "./a/1.jpg"]) == ["./a/1.jpg", "./a/b/2.PNG", "scan"]
    for paths, message in [
        (["a", "nope"], "nope does not exist"),
        (["empty"], "no images"),
        ([], "No images"),
    ]:
        with pytest.raises(InputError, match=message):
            find_images(paths)


def test_reading_data_imports_nothing_heavy():
    modules = ", ".join(f"trickbag.data.{name}" for name in ("readers", "decode", "split", "demo"))
    code = f"import sys, {modules}; assert not {{'torch', 'pandas'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
