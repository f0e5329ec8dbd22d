"""Decoded images, from a memory-mapped file or streamed from their sources. Both give the same pixels."""

import mmap
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...console import note
from ...errors import InputError
from ..decode import Inaccessible, Unreadable
from ..deep import Levels
from ..digests import Digests
from ..index import Location
from ..preprocess import Picture, Preprocess
from .catalog import Catalog

_IMAGES_TRIED = 16
_MAX_REQUEST = 128 * 1024  # Linux cuts longer ones down to the disk's read-ahead.
_PAUSES = (0.1, 0.5, 2.0)  # Seconds before each new try: a network drive may only have stumbled.
_IMAGES_TIMED = 32


class MappedPixels:
    def __init__(self, path: Path, sizes: np.ndarray, checksums: np.ndarray) -> None:
        """Each image's bytes, and their CRC-32."""
        # Read-only: a writable or copy-on-write mapping counts as memory, and one larger than memory is refused.
        with path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), int(sizes.sum()), access=mmap.ACCESS_READ)
        self.path, self.array = path, np.frombuffer(self._mapping, np.uint8).reshape(-1, 3)
        self._edges, self._checksums = np.append(0, sizes.cumsum()), checksums
        self._is_checked = np.zeros(len(sizes), dtype=bool)

    @classmethod
    def open(cls, path: Path, sizes: np.ndarray, checksums: np.ndarray) -> "MappedPixels | None":
        """None unless the file is there, with the right size, and a few images from all over it are right."""
        try:
            mapped = cls(path, sizes, checksums) if path.stat().st_size == sizes.sum() else None
        except (OSError, ValueError):
            return None
        return mapped if mapped and mapped.is_intact(np.linspace(0, len(sizes) - 1, _IMAGES_TRIED, dtype=int)) else None

    def is_intact(self, rows: np.ndarray) -> bool:
        """Each image is checked on its first use, so that a file larger than memory is not read twice."""
        try:
            # Touching a part that has been cut off would kill the process. Deleting the file does no harm.
            if self._mapping.size() < len(self._mapping):
                return False
        except OSError:
            return False
        new, content = rows[~self._is_checked[rows]], self.array.ravel().data
        spans = zip(self._edges[new].tolist(), self._edges[new + 1].tolist(), strict=True)
        if [zlib.crc32(content[start:end]) for start, end in spans] != self._checksums[new].tolist():
            return False
        self._is_checked[new] = True
        return True

    def read_ahead(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Have the disk fetch just these pixels, all at once.

        Left alone, the system waits for each image in turn, and reads far more around it than it needs.
        """
        if hasattr(mmap, "MADV_WILLNEED"):
            firsts = 3 * starts // mmap.PAGESIZE * mmap.PAGESIZE
            for first, end in zip(firsts.tolist(), (3 * (starts + lengths)).tolist(), strict=True):
                for place in range(first, end, _MAX_REQUEST):
                    self._mapping.madvise(mmap.MADV_WILLNEED, place, min(_MAX_REQUEST, end - place))


class Stream:
    def __init__(self, paths: Sequence[Location], preprocess: Preprocess, zoom: float | None, catalog: Catalog) -> None:
        self.paths, self.preprocess, self.zoom, self.catalog = paths, preprocess, zoom, catalog
        self._background = ThreadPoolExecutor(1)
        self._ahead: tuple[np.ndarray, Future[list[np.ndarray]]] | None = None

    def images(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        if self._ahead and np.array_equal(self._ahead[0], rows):
            (_, decoding), self._ahead = self._ahead, None
            return iter(decoding.result())
        return self._read(rows)

    def read_ahead(self, rows: np.ndarray) -> None:
        self._ahead = rows, self._background.submit(list, self._read(rows))

    def _read(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        pictures = self.preprocess.read([self.paths[row] for row in rows], self.zoom)
        for row, picture in zip(rows, pictures, strict=True):
            yield self._checked(row, picture)

    def _checked(self, row: int, picture: Picture | Unreadable) -> np.ndarray:
        """Only the picture that the file held at the start will do."""
        if not self.catalog.shapes[row, 0]:
            return np.zeros((0, 0, 3), np.uint8)
        for pause in _PAUSES:
            if isinstance(picture, Inaccessible):
                time.sleep(pause)
                (picture,) = self.preprocess.read([self.paths[row]], self.zoom)
        if isinstance(picture, Unreadable):
            problem = f"{picture} It could be read at the start"
        elif picture.digest != self.catalog.digests[row].tobytes():
            problem = f"{self.paths[row]} holds another picture than at the start"
        else:
            return picture.pixels
        raise InputError(f"{problem}, and it is not in the cache. Put it back as it was, or start anew.")


@dataclass(eq=False)
class ImageStore:
    pixels: np.ndarray | None  # (P, 3) bytes, read-only; None if the images are streamed
    starts: np.ndarray  # (N,) each image's first pixel
    shapes: np.ndarray  # (N, 2); zeros for an unreadable file
    digests: Digests
    thumbnails: np.ndarray
    levels: Counter[Levels]  # How many of the images that are deeper than 8 bits fit each range.
    unreadable: dict[int, str]
    stream: Stream | None = None
    mapped: MappedPixels | None = None
    lease: object = None  # Keeps the cache's entry from eviction for as long as this lives.

    def image(self, row: int) -> np.ndarray:
        return next(self.images([row]))

    def images(self, rows: Sequence[int] | np.ndarray) -> Iterator[np.ndarray]:
        """In order. Streamed ones are decoded on all cores, so this is quicker than `image` for each."""
        rows = np.asarray(rows, dtype=np.int64)
        for place, row in enumerate(rows):
            if (pixels := self.checked_pixels(rows[place : place + 1])) is None:
                assert self.stream
                yield from self.stream.images(rows[place:])
                return
            start, (height, width) = self.starts[row], self.shapes[row].tolist()
            yield pixels[start : start + height * width].reshape(height, width, 3)

    def joined(self, rows: np.ndarray) -> np.ndarray:
        """A (P, 3) copy of the images' pixels, one image after another."""
        if (pixels := self.checked_pixels(rows)) is None:
            return np.concatenate([image.reshape(-1, 3) for image in self.images(rows)])
        spans = zip(self.starts[rows].tolist(), self.shapes[rows].prod(1).tolist(), strict=True)
        return np.concatenate([pixels[start : start + length] for start, length in spans])

    def read_ahead(self, rows: np.ndarray) -> None:
        """Start on the images that will be asked for next, in the background."""
        if self.mapped:
            self.mapped.read_ahead(self.starts[rows], self.shapes[rows].prod(1))
        elif self.stream:
            self.stream.read_ahead(rows)

    def seconds_to_read_an_image(self) -> float:
        """Measured if the images are streamed, and else next to nothing."""
        if self.pixels is not None or not len(self.shapes):
            return 0.0
        rows = np.unique(np.linspace(0, len(self.shapes) - 1, _IMAGES_TIMED).astype(int))
        started = time.monotonic()
        self.joined(rows)
        return (time.monotonic() - started) / len(rows)

    def checked_pixels(self, rows: np.ndarray) -> np.ndarray | None:
        """`pixels`, if those of `rows` are as they were written."""
        if self.mapped and not self.mapped.is_intact(rows):
            note("The cache is damaged: streaming the images from their files. The next run builds it again.")
            with suppress(OSError):
                self.mapped.path.unlink()
            self.pixels = self.mapped = None
        return self.pixels
