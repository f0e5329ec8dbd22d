"""From a decoded image to the pixels that a network sees. Stored with the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import NamedTuple

import numpy as np
from PIL import Image

from .decode import Unreadable, decode
from .deep import Levels
from .index import Location
from .threads import map_in_threads

Source = Location | PathLike[str] | Image.Image | np.ndarray

PAD_COLOR = (124, 116, 104)
MAX_ZOOM = 1.5
THUMBNAIL_SIDE = 16
_MAX_OVERHANG = 4  # Of a panorama, random crops see the middle four frames.


class Picture(NamedTuple):
    pixels: np.ndarray
    digest: bytes
    levels: Levels | None
    thumbnail: np.ndarray | None = None


@dataclass(frozen=True)
class Preprocess:
    size: tuple[int, int]
    resize: str = "crop"
    crop_fraction: float = 1.0
    levels: Levels | None = None

    def view(self, image: Image.Image) -> np.ndarray:
        """What validation, prediction and calibration see: (height, width, 3) bytes."""
        return self._fit(image, self.size)

    def training_source(self, image: Image.Image, zoom: float) -> np.ndarray:
        """What training crops from: at most `zoom` times the size, and never enlarged.

        A zoom of 1 means that there are no crops to choose, so the frame is that of `view`.
        """
        shape = image.height, image.width
        if self.resize == "crop" and zoom > 1:
            return _cut_centre(image, self._croppable(shape), self.source_shape(shape, zoom))
        return self._fit(image, self.source_shape(shape, zoom))

    def source_shape(self, shape: tuple[int, int], zoom: float) -> tuple[int, int]:
        """The height and width of the training source of an image of `shape`."""
        ratios = shape[0] / self.size[0], shape[1] / self.size[1]
        if self.resize == "crop" and zoom > 1:
            return _scaled(self._croppable(shape), min(1, zoom / min(ratios)))
        native = min(ratios) * self.crop_fraction if self.resize == "crop" else max(ratios)
        return _scaled(self.size, min(zoom, native))

    def _croppable(self, shape: tuple[int, int]) -> tuple[float, float]:
        ratios = shape[0] / self.size[0], shape[1] / self.size[1]
        longest = _MAX_OVERHANG * min(ratios)
        return self.size[0] * min(ratios[0], longest), self.size[1] * min(ratios[1], longest)

    def placement(self, shape: tuple[int, int]) -> np.ndarray:
        """The top, left, height and width of a padded or squashed image of `shape`, in shares of its view."""
        return np.divide(_within(shape, self.size), self.size * 2) if self.resize == "pad" else np.array([0.0, 0, 1, 1])

    def _fit(self, image: Image.Image, size: tuple[int, int]) -> np.ndarray:
        whole = image.height, image.width
        ratios = image.height / size[0], image.width / size[1]
        if self.resize == "squash":
            return _cut_centre(image, whole, size)
        if self.resize == "crop":
            scale = min(ratios) * self.crop_fraction
            return _cut_centre(image, (size[0] * scale, size[1] * scale), size)
        top, left, height, width = _within(whole, size)
        padded = np.full((*size, 3), PAD_COLOR, dtype=np.uint8)
        padded[top : top + height, left : left + width] = _cut_centre(image, whole, (height, width))
        return padded

    def read(
        self, sources: Sequence[Source], zoom: float | None = None, with_thumbnail: bool = False
    ) -> Iterator[Picture | Unreadable]:
        """Decode on all cores, in order: views, or with `zoom` training sources."""
        at_least = round(max(self.size) * MAX_ZOOM)

        def read_one(source: Source) -> Picture | Unreadable:
            try:
                decoded = decode(source, at_least=at_least, levels=self.levels)
            except Unreadable as error:
                return error.with_traceback(None)
            pixels = self.view(decoded.image) if zoom is None else self.training_source(decoded.image, zoom)
            return Picture(pixels, decoded.digest, decoded.levels, thumbnail(decoded.image) if with_thumbnail else None)

        return map_in_threads(read_one, sources)


def thumbnail(image: Image.Image) -> np.ndarray:
    """The whole image in grey, for finding near copies."""
    small = image.convert("L").resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR, reducing_gap=3)
    return np.ndarray(small.size, np.uint8, small.tobytes())


def _scaled(size: tuple[float, float], scale: float) -> tuple[int, int]:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _within(shape: tuple[int, int], size: tuple[int, int]) -> tuple[int, int, int, int]:
    height, width = _scaled(shape, 1 / max(shape[0] / size[0], shape[1] / size[1]))
    return (size[0] - height) // 2, (size[1] - width) // 2, height, width


def _cut_centre(image: Image.Image, cut: tuple[float, float], size: tuple[int, int]) -> np.ndarray:
    top, left = max(0, (image.height - cut[0]) / 2), max(0, (image.width - cut[1]) / 2)
    box = left, top, image.width - left, image.height - top
    if (top, left, size) != (0, 0, (image.height, image.width)):
        image = image.resize((size[1], size[0]), Image.Resampling.BILINEAR, box)
    return np.ndarray((*size, 3), np.uint8, image.tobytes())
