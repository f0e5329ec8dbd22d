"""The cache: its limit, its faults, and streaming in its place."""

import builtins
import errno
import mmap
import os
import shutil
import subprocess
import sys
import threading
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from pictures import save

from trickbag import InputError
from trickbag.data import preprocess as preprocess_module
from trickbag.data.cache import entries
from trickbag.data.cache import store as cache_store
from trickbag.data.cache import writer as cache_writer
from trickbag.data.cache.build import cached
from trickbag.data.cache.status import cache_status, describe_cache
from trickbag.data.cache.store import MappedPixels
from trickbag.data.preprocess import Preprocess
from trickbag.deadline import Deadline

SIDE, COUNT = 40, 5
ENTRY = 25_000  # 24,000 bytes of pixels, and the catalog.
Usage = namedtuple("Usage", "total used free")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRICKBAG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache_store, "_PAUSES", (0, 0))
    return tmp_path / "cache"


@pytest.fixture
def limit(monkeypatch):
    return lambda size: monkeypatch.setenv("TRICKBAG_CACHE_LIMIT", str(size))


@pytest.fixture
def decoded(monkeypatch):
    paths, decode = [], preprocess_module.decode
    monkeypatch.setattr(preprocess_module, "decode", lambda path, **k: paths.append(path) or decode(path, **k))
    return paths


@pytest.fixture
def files(tmp_path):
    def make(name="a", side=SIDE):
        pictures = np.random.default_rng(ord(name)).integers(256, size=(COUNT, side, side, 3), dtype=np.uint8)
        return [str(save(picture, tmp_path / name / f"{n}.bmp")) for n, picture in enumerate(pictures)], pictures

    return make


def store_of(paths, deadline=None):
    return cached(paths, Preprocess((SIDE, SIDE)), None, "Caching", deadline)


def holds(store, pictures):
    return np.array_equal(list(store.images(np.arange(COUNT))), pictures)


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_set_above_the_limit_streams_and_starts_again_without_decoding(files, limit, decoded, cache, capfd):
    paths, pictures = files()
    limit("10kB")
    store_of(paths)
    assert "Streaming 5 images" in (said := capfd.readouterr().err)
    assert "limit is 10.0 kB. TRICKBAG_CACHE_LIMIT" in said
    store = store_of(paths)
    assert (len(decoded), store.pixels) == (COUNT, None)
    assert 0 < bytes_in(cache) < 3000
    assert holds(store, pictures)
    limit("1MB")
    assert np.array_equal(store_of(paths).pixels, pictures.reshape(-1, 3))


def test_a_limit_of_nothing_stores_nothing(files, limit, cache):
    paths, pictures = files()
    limit(0)
    assert holds(store_of(paths), pictures)
    assert bytes_in(cache) == 0
    assert cache_status()["entries"] == 0


def test_images_larger_than_expected_keep_to_the_limit(files, limit, cache, monkeypatch):
    paths, pictures = files()
    monkeypatch.setattr("trickbag.data.cache.build._expected_bytes", lambda *_: 100)
    limit(ENTRY // 2)
    assert holds(store := store_of(paths), pictures)
    assert store.pixels is None
    assert bytes_in(cache) < ENTRY // 2
    limit(4 * ENTRY)
    paths, pictures = files("b")
    assert np.array_equal(store_of(paths).pixels, pictures.reshape(-1, 3))


def test_the_least_recently_used_entry_is_evicted(files, limit, decoded, cache):
    a, b, c = (files(name)[0] for name in "abc")
    limit(2.5 * ENTRY)
    for paths in (a, b, a, c):
        store_of(paths)
        time.sleep(0.02)  # Longer than a tick of the file system's clock.
        assert bytes_in(cache) <= 2.5 * ENTRY
    decoded.clear()
    for paths in (a, c, b):
        store_of(paths)
    assert sorted(decoded) == b


def test_nothing_is_evicted_for_a_set_that_would_not_fit_anyway(files, limit, decoded):
    small, large = files("a")[0], files("b")[0] * 3
    limit(2 * ENTRY)
    store_of(small)
    assert store_of(large).pixels is None
    decoded.clear()
    store_of(small)
    assert not decoded


def test_an_entry_in_use_is_neither_evicted_nor_cleared(files, limit, cache):
    limit(1.5 * ENTRY)
    first = store_of(files("a")[0])
    assert store_of(files("b")[0]).pixels is None
    assert cache_status(clear=True)["entries_in_use"] == len(list(cache.rglob("pixels"))) == 1
    del first
    assert store_of(files("b")[0]).pixels is not None


def test_a_lowered_limit_takes_effect_at_the_next_use(files, limit, cache):
    paths = files("a")[0]
    store_of(paths), store_of(files("b")[0])
    limit(1.5 * ENTRY)
    assert store_of(paths).pixels is not None
    assert bytes_in(cache) < 1.5 * ENTRY


@pytest.mark.parametrize(
    ("text", "size"), [("50GB", 50 * 10**9), ("1.5 tb", 15 * 10**11), ("2GiB", 2**31), ("500M", 5 * 10**8), ("0", 0)]
)
def test_sizes_as_people_write_them(limit, text, size):
    limit(text)
    assert cache_status()["limit"] == size


@pytest.mark.parametrize("text", ["lots", "-1GB", "1,5GB", "50%"])
def test_a_limit_that_is_no_size_is_refused(files, limit, text):
    limit(text)
    with pytest.raises(InputError, match=r"TRICKBAG_CACHE_LIMIT is .* such as 50GB"):
        store_of(files()[0])


def test_the_default_limit_is_half_the_room_and_no_limit_fills_the_disk(files, limit, monkeypatch, capfd):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Usage(10**6, 0, 110_000))
    assert cache_status()["limit"] == 55_000
    limit("1TB")
    assert store_of(files()[0]).pixels is None
    assert "has no room" in capfd.readouterr().err


@pytest.mark.parametrize("fault", ["write", "sync", "others fill it"])
def test_a_disk_that_fills_while_caching_leads_to_streaming(files, monkeypatch, cache, capfd, fault):
    paths, pictures = files()
    if fault == "write":
        if not Path("/dev/full").exists():
            pytest.skip("needs /dev/full")
        path_open = Path.open
        monkeypatch.setattr(
            Path, "open", lambda path, mode="r": path_open(Path("/dev/full") if mode == "r+b" else path, mode)
        )
    elif fault == "sync":
        monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    else:
        monkeypatch.setattr(cache_writer, "_BYTES_BETWEEN_LOOKS_AT_THE_DISK", 10_000)
        monkeypatch.setattr(cache_writer, "usable_disk_space", lambda: -1)
    assert holds(store_of(paths), pictures)
    assert ("no room" if fault == "others fill it" else "No space left") in capfd.readouterr().err
    assert not list(cache.rglob("pixels*"))


def test_a_cache_folder_that_cannot_be_made_leads_to_streaming(files, cache, capfd):
    paths, pictures = files()
    cache.write_text("a file")
    assert holds(store_of(paths), pictures)
    assert f"{cache} cannot be written" in capfd.readouterr().err
    assert cache_status(clear=True)["entries"] == 0


def test_a_read_only_cache_still_serves_what_it_holds(files, decoded, monkeypatch):
    paths, pictures = files()
    store_of(paths)
    monkeypatch.setattr(entries.FileLock, "acquire", failing(errno.EROFS))
    assert holds(store_of(paths), pictures)
    assert len(decoded) == COUNT


@pytest.mark.parametrize("name", ["pixels", "catalog.npz"])
@pytest.mark.parametrize("share", [None, 0, 0.5, 0.99])
def test_an_entry_with_a_file_missing_or_cut_short_is_made_again(files, cache, name, share):
    paths, pictures = files()
    digests = list(store_of(paths).digests)
    (file,) = cache.rglob(name)
    file.unlink() if share is None else os.truncate(file, int(file.stat().st_size * share))
    store = store_of(paths)
    assert np.array_equal(store.pixels, pictures.reshape(-1, 3))
    assert list(store.digests) == digests


def test_a_file_changed_under_its_old_size_and_time_is_noticed(files):
    paths, pictures = files()
    store_of(paths)
    before = Path(paths[0]).stat()
    time.sleep(0.02)
    shutil.copyfile(paths[1], paths[0])
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert np.array_equal(store_of(paths).image(0), pictures[1]) or os.name == "nt"


@pytest.mark.skipif(os.name == "nt", reason="Windows protects a mapped file")
@pytest.mark.parametrize("damage", ["deleted", "cut short"])
def test_an_entry_damaged_during_a_run(files, cache, damage):
    paths, pictures = files()
    store = store_of(paths)
    shutil.rmtree(cache) if damage == "deleted" else os.truncate(next(cache.rglob("pixels")), 0)
    assert np.array_equal(store.joined(np.array([3, 1])), pictures[[3, 1]].reshape(-1, 3))
    assert holds(store, pictures)


def test_an_entry_deleted_while_it_is_built(files, cache, monkeypatch):
    paths, pictures = files()
    decode = preprocess_module.decode
    monkeypatch.setattr(preprocess_module, "decode", lambda *a, **k: shutil.rmtree(cache, True) or decode(*a, **k))
    assert holds(store_of(paths), pictures)


STALLED_BUILD = f"""
import sys, time
from trickbag.data import preprocess
from trickbag.data.cache import build, writer
writer.CacheWriter.finish = lambda *_: print(flush=True) or time.sleep(60)
build.cached(sys.argv[1:], preprocess.Preprocess(({SIDE}, {SIDE})), None, "")
"""


def test_another_process_keeps_its_entry_until_it_is_killed_halfway(files, cache):
    paths, pictures = files()
    with subprocess.Popen([sys.executable, "-c", STALLED_BUILD, *paths], stdout=subprocess.PIPE) as builder:
        try:
            builder.stdout.readline()
            assert cache_status(clear=True)["entries_in_use"] == 1
            with pytest.raises(InputError, match="waiting for another process"):
                store_of(paths, Deadline(time.monotonic(), 1))
        finally:
            builder.kill()
    assert cache_status()["entries_in_use"] == 0
    assert list(cache.rglob("pixels.partial"))
    assert np.array_equal(store_of(paths).pixels, pictures.reshape(-1, 3))
    assert not list(cache.rglob("pixels.partial"))


def test_several_who_want_one_entry_build_it_once(files, decoded):
    paths, pictures = files()
    with ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(store_of, [paths] * 4))
    assert len(decoded) == COUNT
    assert all(np.array_equal(store.pixels, pictures.reshape(-1, 3)) for store in stores)


@pytest.fixture
def stumble(monkeypatch):
    """Make the next few openings of a file fail, as on a network drive."""

    def arrange(path, times):
        left = iter(range(times))

        def open_or_fail(file, *given):
            return (failing(errno.EIO) if file == path and next(left, None) is not None else builtins.open)(
                file, *given
            )

        monkeypatch.setattr("trickbag.data.decode.open", open_or_fail, raising=False)

    return arrange


def test_a_passing_read_error_is_not_remembered_but_a_damaged_file_is(files, stumble, decoded):
    paths, pictures = files()
    Path(paths[0]).write_bytes(b"not an image")
    stumble(paths[2], 2)
    assert list(store_of(paths).unreadable) == list(store_of(paths).unreadable) == [0, 2]
    assert len(decoded) == COUNT + 1
    store = store_of(paths)
    assert list(store.unreadable) == [0]
    assert np.array_equal(store.image(2), pictures[2])


def test_streaming_tries_again_after_a_passing_read_error(files, limit, stumble):
    paths, pictures = files()
    limit(0)
    store = store_of(paths)
    stumble(paths[2], 2)
    assert holds(store, pictures)


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("change", ["vanishes", "is another picture", "is cut short"])
def test_a_file_that_changes_while_streaming_is_named(files, limit, change, ahead):
    paths, _ = files()
    limit(0)
    store, file, rows = store_of(paths), Path(paths[3]), np.array([1, 3])
    content = {"is another picture": Path(paths[0]).read_bytes(), "is cut short": file.read_bytes()[:-99]}.get(change)
    file.write_bytes(content) if content else file.unlink()
    if ahead:
        store.read_ahead(rows)
    with pytest.raises(InputError, match=r"3\.bmp.*Put it back"):
        store.joined(rows)


def test_streamed_images_are_decoded_ahead_in_the_background_and_only_once(files, limit, decoded, monkeypatch):
    paths, pictures = files()
    limit(0)
    store, rows, go_on, decode = store_of(paths), np.array([4, 0]), threading.Event(), preprocess_module.decode
    monkeypatch.setattr(preprocess_module, "decode", lambda *a, **k: go_on.wait(5) and decode(*a, **k))
    store.read_ahead(rows)
    assert len(decoded) == COUNT
    go_on.set()
    assert np.array_equal(store.joined(rows), pictures[rows].reshape(-1, 3))
    assert len(decoded) == COUNT + 2
    store.read_ahead(rows)
    assert np.array_equal(store.joined(np.array([2])), pictures[2].reshape(-1, 3))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file")
def test_a_file_larger_than_memory_can_be_mapped(tmp_path):
    size = 3 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    with (tmp_path / "pixels").open("wb") as file:
        file.seek(size - 3)
        file.write(b"abc")
    mapped = MappedPixels(tmp_path / "pixels", np.array([size]), np.zeros(1))
    (tmp_path / "pixels").unlink()
    mapped.read_ahead(np.array([size // 3 - 100_000]), np.array([100_000]))
    assert mapped.array[-1].tobytes() == b"abc"


def test_clearing_removes_only_what_trickbag_made(files, cache, tmp_path):
    store_of(files()[0])
    unfinished = ["images/" + "b" * 32 + "/pixels"]
    theirs = ["notes.txt", "images/cat.jpg", "images/holiday/pixels", "images/" + "a" * 32 + "/photo.jpg", "far/pixels"]
    for name in unfinished + theirs:
        (cache / name).parent.mkdir(exist_ok=True)
        (cache / name).write_text("12345")
    (cache / "images" / ("c" * 32)).symlink_to(cache / "far")
    ours = bytes_in(cache) - 5 * len(theirs)
    assert (cache_status()["entries"], cache_status()["bytes"]) == (2, ours)
    result = cache_status(clear=True)
    assert (result["removed_entries"], result["removed_bytes"], result["entries"], result["bytes"]) == (2, ours, 0, 0)
    left = {file.relative_to(cache).as_posix() for file in cache.rglob("*") if file.is_file() and file.stat().st_size}
    assert left == set(theirs)
    assert describe_cache(result)[:2] == [f"Cache: {cache}", f"Removed 2 entries, {ours / 1000:.1f} kB."]


def test_showing_an_absent_cache_makes_nothing(cache):
    assert "Holds 0 bytes in 0 entries." in describe_cache(cache_status(clear=True))
    assert not cache.exists()
