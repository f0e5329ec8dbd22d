"""Decode once: images of any shapes, one after another in a memory-mapped file."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from ..console import progress
from ..deadline import Deadline
from .decode import Levels, Unreadable
from .locations import cache_folder
from .preprocess import Preprocess

_LAYOUT = 1  # Raise it when the decoder, the resizing or the files change.
_DIGEST_BYTES = 16


@dataclass(frozen=True)
class Store:
    pixels: np.ndarray  # (P, 3) bytes
    starts: np.ndarray  # (N,) each image's first pixel
    shapes: np.ndarray  # (N, 2); zeros for an unreadable file
    digests: list[bytes]
    levels: list[Levels]  # Each range that an image deeper than 8 bits fits, once.
    unreadable: dict[int, str]

    def image(self, row: int) -> np.ndarray:
        height, width = self.shapes[row]
        return self.pixels[self.starts[row] : self.starts[row] + height * width].reshape(height, width, 3)


def cached(
    paths: Sequence[str],
    preprocess: Preprocess,
    zoom: float | None,
    title: str,
    deadline: Deadline | None = None,
) -> Store:
    """The images' views, or with `zoom` their training sources, from the cache or through it."""
    entry = cache_folder() / "images" / _key(paths, preprocess, zoom)
    entry.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with FileLock(entry.with_suffix(".lock")):
        try:
            return _open(entry)
        except (OSError, ValueError, EOFError):
            pass  # Not there yet, or cut short.
        with progress(title, deadline) as update:
            _build(entry, paths, preprocess, zoom, update)
        return _open(entry)


def _key(paths: Sequence[str], preprocess: Preprocess, zoom: float | None) -> str:
    key = hashlib.blake2b(repr((_LAYOUT, preprocess, zoom)).encode(), digest_size=16)
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files is slow)
            identity = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError:  # The decoder will name it.
            identity = 0, 0, 0
        key.update(ascii((path, identity)).encode())
    return key.hexdigest()


def _build(
    entry: Path,
    paths: Sequence[str],
    preprocess: Preprocess,
    zoom: float | None,
    update: Callable[[float], None],
) -> None:
    shutil.rmtree(entry, ignore_errors=True)
    entry.mkdir()
    shapes = np.zeros((len(paths), 2), dtype=np.int64)
    digests = np.zeros((len(paths), _DIGEST_BYTES), dtype=np.uint8)
    levels, unreadable = set(), {}
    try:
        with (entry / "pixels").open("wb") as file:
            for row, picture in enumerate(preprocess.read(paths, zoom)):
                if isinstance(picture, Unreadable):
                    unreadable[row] = str(picture)
                else:
                    file.write(picture.pixels.data)
                    shapes[row] = picture.pixels.shape[:2]
                    digests[row].data[:] = picture.digest
                    levels.add(picture.levels)
                if row % 16 == 0:
                    update(row / len(paths))
            file.write(bytes(3))  # An empty file cannot be mapped.
        np.save(entry / "shapes.npy", shapes)
        np.save(entry / "digests.npy", digests)
        # Written last: an entry counts only once this is whole.
        found = {"levels": sorted(filter(None, levels)), "unreadable": unreadable}
        (entry / "found.json").write_text(json.dumps(found))
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise


def _open(entry: Path) -> Store:
    found = json.loads((entry / "found.json").read_text())
    shapes = np.load(entry / "shapes.npy")
    ends = np.cumsum(shapes.prod(1))
    pixel_count = int(shapes.prod(1).sum()) + 1
    return Store(
        # Copy-on-write, because PyTorch shares only writable arrays.
        pixels=np.memmap(entry / "pixels", np.uint8, "c", shape=(pixel_count, 3)),
        starts=ends - shapes.prod(1),
        shapes=shapes,
        digests=[digest.tobytes() for digest in np.load(entry / "digests.npy")],
        levels=[(low, high) for low, high in found["levels"]],
        unreadable={int(row): message for row, message in found["unreadable"].items()},
    )
