from collections import Counter

import pytest
from PIL import Image

from trickbag.data import demo
from trickbag.data.readers import read_index
from trickbag.errors import InputError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRICKBAG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_sample_is_small_and_credited():
    assert sum(file.stat().st_size for file in demo.ARCHIVE.parent.iterdir()) <= 3_000_000
    notice = demo.ARCHIVE.with_name("LICENSE.txt").read_text()
    assert "Zalando" in notice
    assert "Permission is hereby granted" in notice


def test_the_demo_is_balanced_and_unpacked_once(cache, tmp_path, monkeypatch, capsys):
    index = read_index("demo")
    assert (index.name, len(index.classes), list(cache.iterdir())) == ("demo", 10, [index.root])
    counts = Counter((sample.split, sample.label) for sample in index.samples)
    assert {counts["val", name] for name in index.classes} == {100}
    (per_class,) = {counts["train", name] for name in index.classes}
    assert per_class >= 700
    with Image.open(index.root / "train" / "ankle-boot" / "0000.png") as first:
        # The first image of Fashion-MNIST's training set.
        assert (first.size, sum(first.tobytes())) == ((28, 28), 76247)

    monkeypatch.delattr(demo, "_unpack")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo" / "cat").mkdir(parents=True)
    (tmp_path / "demo" / "cat" / "1.jpg").touch()
    assert read_index("demo") == index
    assert "./demo" in capsys.readouterr().err
    assert read_index("./demo").classes == ["cat"]


def test_a_failed_unpacking_leaves_nothing(cache, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Image.Image, "save", full_disk)
    with pytest.raises(InputError, match=r"No space left.*TRICKBAG_CACHE"):
        read_index("demo")
    assert not list(cache.iterdir())
