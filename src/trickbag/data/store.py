"""A list of files' decoded images. They are the same whether they come from the cache or from the files."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ..console import note
from .decode import Levels
from .digests import Digests
from .mapped import MappedPixels
from .streaming import Stream

_IMAGES_TIMED = 32


@dataclass(eq=False)
class Store:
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
