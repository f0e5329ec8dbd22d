"""What the audit reports, as a document and in words."""

import json
import subprocess
import sys

import pytest
from pictures import make_classes
from PIL import ExifTags, Image
from scenes import check, names, scene, write

from trickbag.audit import brief, describe
from trickbag.data.dataset import prepare
from trickbag.data.preprocess import Preprocess
from trickbag.data.readers import read_index


def scenes(seeds):
    return {name: scene(seed) for name, seed in seeds.items()}


def words(result):
    return "\n".join(describe(result))


def briefly(root, val_fraction=None):
    return brief(prepare(read_index(root), Preprocess((16, 16)), 1, val_fraction))


@pytest.fixture(scope="module")
def messy(tmp_path_factory):
    root = tmp_path_factory.mktemp("messy")
    train = {"cat/1.png": 1, "cat/1.bmp": 1, "cat/2.png": 2, "dog/2.png": 2, "dog/3.png": 3, "dog/4.png": 4}
    write(root / "train", scenes(train))
    write(root / "val", scenes({"dog/3.png": 3, "dog/4.jpg": 4, "cat/5.png": 5}))
    (root / "train/cat/empty.jpg").touch()
    (root / "val/dog/cut.jpg").write_bytes((root / "val/dog/4.jpg").read_bytes()[:1500])
    (root / "train/cat/notes.txt").touch()
    return root


def test_the_document_sorts_each_fault(messy):
    result = json.loads(json.dumps(check(messy)))
    twice, conflict = ["train/cat/1.bmp", "train/cat/1.png"], ["train/cat/2.png", "train/dog/2.png"]
    leak, near_leak = ["train/dog/3.png", "val/dog/3.png"], ["train/dog/4.png", "val/dog/4.jpg"]
    assert names(result, "duplicates") == [twice, conflict, leak, near_leak]
    assert names(result, "exact_duplicates") == [twice, conflict, leak]
    assert names(result, "near_duplicates") == [near_leak]
    assert names(result, "leaks") == [leak, near_leak]
    assert names(result, "conflicts") == [conflict]
    assert result["leaked_images"] == {"val": 2}
    empty, cut = result["unreadable"]
    assert "is empty" in result["unreadable_reasons"][empty]
    assert "truncated" in result["unreadable_reasons"][cut]
    assert result["classes"] == {"cat": {"train": 3, "val": 1}, "dog": {"train": 3, "val": 2}}
    assert (result["images"], result["splits"]) == (9, {"train": 6, "val": 3})
    assert (result["ignored"], result["refusals"]) == ({".txt": 1}, [])


def test_the_words_name_files_and_fixes(messy):
    text = words(check(messy)).replace("\\", "/")
    assert "Keep the copy whose label is right.\n  exact  train/cat/2.png, train/dog/2.png" in text
    assert "leaves out its copies of 2 of 3 val images" in text
    assert "near   train/dog/4.png, val/dog/4.jpg" in text
    assert "Unreadable: 2 files" in text
    assert "Sizes: all 120x90." in text


def test_clean_data_is_called_clean(shapes):
    assert describe(check(shapes))[-1].startswith("Found no ")
    assert briefly(shapes) == []


@pytest.mark.parametrize(
    ("seeds", "cause"),
    [
        ({"cat/1.png": 1}, "only one class"),
        ({"train/a/1.png": 1, "train/b/2.png": 2, "val/c/3.png": 3}, "not in train: the class c"),
        ({"val/a/1.png": 1, "val/b/2.png": 2}, "no training images"),
        ({"train/a/1.png": 1, "train/b/2.png": 2, "val/b/2.png": 2}, "class b is unreadable or also in val"),
    ],
)
def test_data_that_training_refuses_is_checked_and_explained(tmp_path, seeds, cause):
    result = check(tmp_path, scenes(seeds))
    assert result["images"] == len(seeds)
    assert cause in result["refusals"][0]
    assert cause in words(result)


def test_no_readable_image(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").write_text("not a picture")
    result = check(tmp_path)
    assert (result["images"], result["sizes"], result["duplicates"]) == (0, None, [])
    assert "Unreadable: 2 files" in words(result)


def test_sizes_are_upright_and_whole(tmp_path):
    write(tmp_path, {"a/1.png": scene(1, (8, 6)), "a/2.png": scene(2), "a/3.png": scene(3)})
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    scene(4).resize((1600, 1200)).save(tmp_path / "a/4.jpg", exif=exif)
    result = check(tmp_path)
    assert result["sizes"]["common"][0] == {"width": 120, "height": 90, "images": 2}
    assert "Sizes by area: from 8x6 to 1200x1600, median 120x90. The smallest may be" in words(result)


def test_long_lists_are_cut(tmp_path):
    result = check(tmp_path, scenes({f"{seed}/{copy}.png": seed for seed in range(30) for copy in range(5)}))
    assert len(result["duplicates"]) == 30
    assert len(describe(result)) < 30
    assert "and 25 more; --json lists all" in words(result)


def test_uneven_and_unscored_classes(tmp_path):
    make_classes(tmp_path / "train", {"red": 30, "blue": 2})
    make_classes(tmp_path / "val", {"red": 2}, seed=1)
    text = words(check(tmp_path))
    assert "Under 10 training images: blue." in text
    assert "No val images: blue." in text
    for said in (text, *briefly(tmp_path)):
        assert "red has 30 training images and blue 2" in said
    assert len(briefly(tmp_path)) == 1


def test_odd_class_names_stay_as_they_are(tmp_path):
    labels = ["<script>", "=1+1", "[red]{x}", "\x1b[2J"]
    write(tmp_path, scenes({f"{number}.png": number for number in range(4)}))
    rows = [f"{number}.png,{label}" for number, label in enumerate(labels)]
    (tmp_path / "metadata.csv").write_text("\n".join(["path,label", *rows]))
    result = check(tmp_path)
    assert list(result["classes"]) == sorted(labels)
    assert all(f"         1  {label}" in describe(result) for label in labels)


def test_the_short_version_counts_what_training_kept(messy):
    (line,) = briefly(messy)
    assert line.startswith("The data has 2 exact duplicates, 1 picture under two labels. `trickbag check`")


def test_the_short_version_sees_held_out_images(tmp_path):
    write(tmp_path, scenes({f"{'ab'[seed % 2]}/{seed}-{copy}.png": seed for seed in range(8) for copy in range(2)}))
    assert "8 exact duplicates" in briefly(tmp_path, val_fraction=0.25)[0]


def test_the_audit_needs_no_pytorch():
    subprocess.run([sys.executable, "-c", "import sys, trickbag.audit; assert 'torch' not in sys.modules"], check=True)
