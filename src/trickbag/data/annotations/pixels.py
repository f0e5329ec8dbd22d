"""The one mask decoder: from a file to a class number for each pixel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from ...errors import InputError
from ..decode import opened_upright, turned
from .legend import IGNORED, Legend, Value
from .samples import Masked

_MAX_COLOURS = 4096
_JPEG_NOISE = 48
_SHARE_OF_A_JPEG_NEAR_TWO_LEVELS = 0.95


class Tone(NamedTuple):
    """What some of a mask's pixels hold."""

    number: int | None  # Its grey level or palette index; None for a true colour.
    colour: str | None  # None for numbers beyond a byte.

    def value(self, legend: Legend) -> Value | None:
        return self.colour if legend.is_coloured else self.number


class Mask(NamedTuple):
    codes: np.ndarray  # (height, width) keys of `tones`.
    tones: dict[int, Tone]
    counts: dict[int, int]
    has_palette: bool


def read_mask(path: str, orientation: int = 1) -> Mask:
    image, kind = opened_upright(path)
    image = turned(_two_levels(image, path) if kind == "JPEG" else image, orientation)
    if image.mode.startswith(("I", "F")):
        numbers = np.asarray(image)
        if not (np.isfinite(numbers) & (numbers >= 0) & (numbers == np.floor(numbers))).all():
            raise InputError(f"{path} must hold whole numbers from 0 up, with {IGNORED} for pixels to ignore.")
        codes = numbers.astype(np.int64)
        counts = dict(zip(*(part.tolist() for part in np.unique(codes, return_counts=True)), strict=True))
        return Mask(codes, {code: Tone(code, None) for code in counts}, counts, False)
    if image.mode in ("1", "L", "P"):
        image = image.convert("L") if image.mode == "1" else image
        counts = {code: count for code, count in enumerate(image.histogram()) if count}
        palette = bytes(image.getpalette() or np.arange(256, dtype=np.uint8).repeat(3)).ljust(768, b"\0")
        tones = {code: Tone(code, f"#{palette[3 * code : 3 * code + 3].hex()}") for code in counts}
        return Mask(np.asarray(image), tones, counts, image.mode == "P")
    return _from_colours(image.convert("RGBA"), path)


def class_map(sample: Masked, legend: Legend, classes: Sequence[str]) -> np.ndarray:
    """Each pixel's place in `classes`, or IGNORED, at the mask's own size."""
    mask, meanings = read_mask(sample.annotation, sample.orientation), dict(legend.meanings)
    places: dict[str | None, int] = {name: place for place, name in enumerate(classes)}
    codes = sorted(mask.tones)
    names = [meanings.get(mask.tones[code].value(legend)) for code in codes]  # type: ignore[arg-type]
    numbers = np.array([places.get(name, IGNORED) for name in names], dtype=np.uint8)
    if mask.codes.dtype == np.uint8:
        return numbers[np.searchsorted(codes, np.arange(codes[-1] + 1))][mask.codes]
    return numbers[np.searchsorted(np.array(codes, dtype=mask.codes.dtype), mask.codes)]


def _from_colours(image: Image.Image, path: str) -> Mask:
    """Clear pixels count as black."""
    found = image.getcolors(_MAX_COLOURS)
    if found is None:
        raise InputError(f"{path} has over {_MAX_COLOURS:,} colours, so it is no mask. Save masks without smoothing.")
    tones, counts = {}, {}
    for count, channels in found:
        rgba = bytes(channels)  # type: ignore[arg-type]
        code, rgb = int.from_bytes(rgba, "little"), rgba[:3] if rgba[3] else bytes(3)
        tones[code], counts[code] = Tone(rgb[0] if len(set(rgb)) == 1 else None, f"#{rgb.hex()}"), count
    return Mask(np.asarray(image).view("<u4")[..., 0], tones, counts, False)


def _two_levels(image: Image.Image, path: str) -> Image.Image:
    """JPEG blurs every value, so only black and white can be told apart again."""
    grey = image.convert("L")
    histogram = grey.histogram()
    is_clean = sum(histogram[_JPEG_NOISE:-_JPEG_NOISE]) <= (1 - _SHARE_OF_A_JPEG_NEAR_TWO_LEVELS) * sum(histogram)
    if not is_clean or not (any(histogram[128:]) or histogram[0] == sum(histogram)):
        raise InputError(f"{path} is a JPEG, which blurs a mask's values unless they are black and white. Use PNG.")
    return grey.point(lambda level: 255 * (level >= 128))
