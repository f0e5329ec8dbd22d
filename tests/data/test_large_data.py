"""Whole runs on streamed data, the limits, and the lean forms of what is kept for each image."""

import base64
import hashlib
import json
import os
import re

import numpy as np
import pytest
from pictures import make_classes, same_weights, save

import trickbag
from trickbag import InputError
from trickbag.data import index as index_module
from trickbag.data.cache import store as cache_store
from trickbag.data.dataset import prepare
from trickbag.data.digests import Digests
from trickbag.data.preprocess import Preprocess
from trickbag.data.readers import read_index
from trickbag.runs import split_file
from trickbag.runs.metadata import SeenImages, data_identity
from trickbag.tasks.classification.batches import LabelBatches


def test_a_streamed_run_ends_with_the_same_weights_and_scores(train, tmp_path, monkeypatch, capfd):
    root = tmp_path / "data"
    make_classes(root / "train", {"blue": 6, "red": 6}, shape=(30, 40))
    make_classes(root / "train", {"green": 6}, shape=(50, 12), seed=1)
    make_classes(root / "test", {"blue": 2, "red": 2}, seed=2)
    save(np.arange(400, dtype=np.uint16).reshape(20, 20), root / "train/red/deep.png")
    (root / "train/red/empty.png").touch()
    options = {"epochs": 2, "crop_area": 0.5, "flip": True, "mixup": 0.4}
    from_the_cache = train(root, **options)
    assert "Streaming" not in capfd.readouterr().err
    monkeypatch.setenv("TRICKBAG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TRICKBAG_CACHE_LIMIT", "1kB")
    streamed = train(root, **options)
    assert capfd.readouterr().err.count("Streaming") == 3
    assert same_weights(from_the_cache, streamed)
    assert streamed.split == from_the_cache.split
    assert all(streamed.metrics[key] == from_the_cache.metrics[key] for key in ("top1", "test_top1", "temperature"))


def test_a_streamed_run_by_time(train, tmp_path, monkeypatch):
    monkeypatch.setenv("TRICKBAG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TRICKBAG_CACHE_LIMIT", "0")
    monkeypatch.setattr("trickbag.tasks.classification.task.Classification.max_epochs", lambda *_: 2)
    assert train(epochs=None, time=120).metrics["steps"] == 12


def test_read_only_data_is_trained_on_and_left_as_it_was(train, tmp_path):
    root = make_classes(tmp_path / "data", {"blue": 6, "red": 6})
    paths = [root, *root.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    before = [path.stat().st_ctime_ns for path in paths]  # Root may write all the same, and this would show it.
    try:
        assert train(root).metrics["steps"]
        assert [path.stat().st_ctime_ns for path in paths] == before
    finally:
        for path in paths:
            path.chmod(0o755)


def test_too_many_classes_are_refused_before_any_file_is_looked_for(tmp_path):
    rows = (f"{number}.jpg,c{number}\n" for number in range(index_module.MAX_CLASSES + 1))
    (tmp_path / "labels.csv").write_text("path,label\n" + "".join(rows))
    with pytest.raises(InputError, match="100,001 classes, and the limit is 100,000"):
        read_index(tmp_path / "labels.csv")


def test_the_limit_on_classes_holds_for_folders(shapes, monkeypatch):
    monkeypatch.setattr(index_module, "MAX_CLASSES", 3)
    assert len(read_index(shapes).classes) == 3
    monkeypatch.setattr(index_module, "MAX_CLASSES", 2)
    with pytest.raises(InputError, match="3 classes, and the limit is 2"):
        read_index(shapes)


def test_too_large_a_label_file_is_refused_unread(tmp_path):
    (table := tmp_path / "labels.csv").touch()
    os.truncate(table, 2_500_000_000)
    with pytest.raises(InputError, match=r"2\.5 GB, and the limit for a label file is 2\.0 GB"):
        read_index(table)
    table.unlink()


AWKWARD_DIGESTS = [bytes(16), b"\xff" * 16, b"\x00\x01" + bytes(14), b"\x80" + bytes(15), b"abcde" + bytes(11)]


def test_digests_keep_their_zero_bytes():
    digests = Digests(np.array(AWKWARD_DIGESTS, "V16"))
    assert list(digests) == [digests[row] for row in range(5)] == AWKWARD_DIGESTS
    assert list(digests[np.array([3])] + digests[:1]) == [AWKWARD_DIGESTS[3], AWKWARD_DIGESTS[0]]


def test_seen_is_stored_as_sorted_five_byte_prefixes():
    stored = SeenImages("data", AWKWARD_DIGESTS * 2, []).to_json()
    prefixes = sorted(digest[:5] for digest in AWKWARD_DIGESTS)
    assert stored == {"data": "data", "trained": base64.b64encode(b"".join(prefixes)).decode(), "validated": ""}
    seen = SeenImages.from_json(stored)
    assert seen.trained == set(prefixes)
    assert [prefix in seen.trained for prefix in (b"abcde", b"abcdf")] == [True, False]
    assert b"abcde" not in seen.validated
    assert seen.trained.count([bytes(16), bytes(16), b"z" * 16]) == 2


def test_split_json_is_what_json_dumps_would_write(tmp_path, monkeypatch):
    root = make_classes(tmp_path / "data", {"caf\u00e9 {1}": 5, "it's": 5})
    (root / "it's/empty.png").touch()
    index = read_index(root)
    data = prepare(index, Preprocess((8, 8)), 1, 0.2)
    seen = SeenImages(data_identity(index), data.train.digests, data.val.digests)
    monkeypatch.setattr(split_file, "_LINES_AT_A_TIME", 3)
    split_file.write_split(tmp_path, index, data, seen)
    expected = {"format_version": 1, "root": "data"}
    for name in ("train", "val", "test"):
        expected[name] = {index.relative(sample): sample.label for sample in getattr(data, name).samples}
    expected |= {"unreadable": ["Cannot read it's/empty.png: the file is empty."], "leaked": [], "seen": seen.to_json()}
    assert (tmp_path / "split.json").read_text() == json.dumps(expected, indent=1) + "\n"
    listing = ascii(sorted(file.relative_to(root).as_posix() for file in root.glob("*/*")))
    assert seen.data == hashlib.blake2b(listing.encode(), digest_size=8).hexdigest()


def test_a_run_stopped_by_a_vanished_file_ends_as_an_unbroken_one(train, tmp_path, monkeypatch):
    root = make_classes(tmp_path / "data", {"blue": 10, "red": 10})
    monkeypatch.setenv("TRICKBAG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TRICKBAG_CACHE_LIMIT", "0")
    unbroken, augmented = train(root, epochs=4), LabelBatches.augmented
    file, elsewhere = root / next(iter(unbroken.split["train"])), tmp_path / "elsewhere"

    def lose_the_file(batches, step, *rest):
        if step == 3:
            file.rename(elsewhere)
        return augmented(batches, step, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(LabelBatches, "augmented", lose_the_file)
        patch.setattr(cache_store, "_PAUSES", ())
        with pytest.raises(InputError, match=re.escape(str(file))):
            train(root, epochs=4, checkpoint_every=0.001)
    elsewhere.rename(file)
    resumed = trickbag.resume(tmp_path / "runs/1")
    assert resumed.metrics["resumed_from_step"] > 0
    assert same_weights(resumed, unbroken)
