"""A mask's pixels: their tones, the two tones of a blurred mask, and the class of each."""

from collections import Counter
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
_MIN_CONTRAST, _NOISE = 32, 8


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


def edge_counts(codes: np.ndarray) -> dict[int, int]:
    """For each code, its pixels that start no 2 x 2 patch of it. A blurred tone has hardly any others."""
    corner = codes[:-1, :-1]
    is_edge = np.ones(codes.shape, dtype=bool)
    is_edge[:-1, :-1] = (corner != codes[1:, :-1]) | (corner != codes[:-1, 1:]) | (corner != codes[1:, 1:])
    return dict(zip(*(part.tolist() for part in np.unique(codes[is_edge], return_counts=True)), strict=True))


def nearest_tones(counts: Counter[Value], thin: set[Value]) -> dict[Value, Value]:
    """If there are two main tones and all others are blends or noise, the main one for each other. Else empty."""
    points = {value: np.array([value] if isinstance(value, int) else [*bytes.fromhex(value[1:])]) for value in counts}

    def distance(one: Value, other: Value) -> int:
        return int(np.abs(points[one] - points[other]).max())

    commonest = [value for value, _ in counts.most_common()]
    apart = [value for value in commonest if distance(value, commonest[0]) >= _MIN_CONTRAST]
    if not apart or commonest[0] in thin:
        return {}
    # Thin lines may have no patch of their own tone, which is then the farthest.
    second = next(
        (value for value in apart if value not in thin), max(apart, key=lambda value: distance(value, commonest[0]))
    )
    dark, light = sorted((commonest[0], second), key=lambda value: points[value].sum())
    others = [value for value in commonest if value not in (dark, light)]
    near_light = [value for value in others if distance(value, light) <= _NOISE]
    between = [value for value in others if min(distance(value, dark), distance(value, light)) > _NOISE]
    # A sharp filter overshoots a little, and a third tone by more.
    if any(max(distance(value, dark), distance(value, light)) > 1.25 * distance(dark, light) for value in between):
        return {}
    # Small numbers alone are classes, and so is one tone in between, such as a trimap's outline.
    if not (near_light or len(between) > 1) or not thin.issuperset(others):
        return {}
    return {
        value: min((dark, light), key=lambda main: np.square(points[value] - points[main]).sum()) for value in others
    }
