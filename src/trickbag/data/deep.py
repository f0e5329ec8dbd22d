"""Images with more than 8 bits per value: reading every bit, and scaling to 8."""

import io
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress

import numpy as np
from PIL import Image, ImageFile

Levels = tuple[float, float]
"""The raw values that mean black and white."""

_PHOTOMETRIC, _PLANAR, _BITS_PER_SAMPLE, _SAMPLE_FORMAT = 262, 284, 258, 339  # TIFF tags
_NO_DATA = 1e30  # map and microscope software marks missing pixels with the largest float
_FAR = 4  # times beyond the rest is an outlier
_MAX_STUCK_VALUES, _NEAR_SATURATION = 3, 2**14
_OUTLIER_SHARE = 0.1  # of the images
_SMALL_FILLS = (99, 255, 999, 9999)  # with either sign; larger ones are near saturation
_ROUNDING = 1e-3  # the share by which floats may overshoot their range


@dataclass(frozen=True)
class DeepPixels:
    values: np.ndarray  # float32, height x width x (1 or 3)
    opacity: np.ndarray | None = None  # from 0 to 1, height x width x 1
    inverted: bool = False  # the lowest value is white

    def fitted_levels(self) -> Levels:
        """The usual range that holds all but the outliers: whole bits for integers, powers of two for floats."""
        is_known = np.abs(self.values) < _NO_DATA
        known = self.values[is_known & ~_outliers(np.abs(np.where(is_known, self.values, 0)))]
        low, high = float(known.min(initial=0)), float(known.max(initial=0))
        if max(-low, high) > 1 and np.array_equal(known, np.rint(known)):
            black = -(2 ** (int(-low) - 1).bit_length()) if low < 0 else 0
            return black, 2 ** max(int(high).bit_length(), 8) - 1
        white = _power_of_two_above(max(high, 1))
        return (-_power_of_two_above(-low) if -low > _ROUNDING * high else 0), white

    def to_image(self, levels: Levels) -> Image.Image:
        black, white = levels
        with np.errstate(over="ignore", invalid="ignore"):
            shade = np.nan_to_num((self.values - black) / (white - black)).clip(0, 1)
        if self.inverted:
            shade = 1 - shade
        if self.opacity is not None:
            shade = 1 - (1 - shade) * self.opacity
        pixels = np.rint(shade * 255).astype(np.uint8)
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")


def shared_levels(ranges: Mapping[Levels, int]) -> Levels:
    """One range for a set, from how many images fit each. A few that are far wider than the others are clipped."""
    widths = np.array([white - black for black, white in ranges])
    usual = np.quantile(widths.repeat(list(ranges.values())), 1 - _OUTLIER_SHARE, method="lower")
    blacks, whites = zip(*compress(ranges, widths < 3 * _FAR * usual), strict=True)
    return min(blacks), max(whites)


def _outliers(sizes: np.ndarray) -> np.ndarray:
    """The pixels that are stuck, or filled with a value such as 65535 or -9999, given their distances from 0."""
    rest = sizes
    for _ in range(2):  # A fill is one value far beyond all others, and there may be one at either end.
        lower = np.where(rest < rest.max(), rest, 0)
        is_a_drawing = not ((lower > 0) & (lower < lower.max())).any()
        may_be_a_fill = (rest.max() in _SMALL_FILLS or rest.max() >= _NEAR_SATURATION) and not is_a_drawing
        rest = lower if may_be_a_fill and rest.max() > 2 * _FAR * lower.max() else rest
    # A stuck pixel, row or column is one pixel wide, so no 2 x 2 patch lies wholly within it.
    rows = np.minimum(rest[1:], rest[:-1])
    extent = np.minimum(rows[:, 1:], rows[:, :-1]).max(initial=0) or np.inf
    far = np.unique(rest[rest > _FAR * extent])
    are_stars = len(far) > _MAX_STUCK_VALUES and far[-1] < _NEAR_SATURATION
    return sizes > (rest.max() if are_stars else min(rest.max(), _FAR * extent))


def _power_of_two_above(value: float) -> float:
    return 2.0 ** math.ceil(math.log2(value / (1 + _ROUNDING)))


def from_array(array: np.ndarray, transparent: object = None) -> DeepPixels:
    """From height x width (x 1 to 4 channels). `transparent` is the colour that a PNG marks as clear."""
    with np.errstate(over="ignore"):
        values = np.atleast_3d(array).astype(np.float32)
    if values.shape[2] in (2, 4):
        alpha = np.nan_to_num(values[..., -1:])
        opaque = 65535 if array.dtype.kind == "u" else 1 if alpha.max() < 2 else 255
        return DeepPixels(values[..., :-1], (alpha / opaque).clip(0, 1))
    if transparent is not None:
        return DeepPixels(values, (values != np.asarray(transparent)).any(axis=2, keepdims=True))
    return DeepPixels(values)


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def read_deep_grey(image: Image.Image) -> DeepPixels:
    tags = getattr(image, "tag_v2", {})
    if _is_unloaded(image) and image.tile[0].codec_name == "libtiff":  # type: ignore[attr-defined]
        # libtiff returns native byte order, which Pillow expects only for unsigned values.
        native = {"F;32BF": "F;32NF", "I;16BS": "I;16NS", "I;32BS": "I;32NS"}
        _unpack_as(image, native.get(raw_mode(image), raw_mode(image)))
    array = np.asarray(image)
    if image.mode == "I" and tags and tags.get(_SAMPLE_FORMAT, (1,))[0] == 1:
        array = array.view(np.uint32)
    pixels = from_array(array, image.info.get("transparency"))
    return DeepPixels(pixels.values, pixels.opacity, inverted=tags.get(_PHOTOMETRIC) == 0)


def is_deep_colour(image: Image.Image) -> bool:
    """Whether loading `image` would drop the low byte of each value."""
    if image.mode not in ("RGB", "RGBA", "LA") or image.format not in ("PNG", "TIFF"):
        return False
    bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, ())
    return _is_unloaded(image) and (";16" in raw_mode(image) or 16 in bits)


def read_deep_colour(image: Image.Image, content: bytes) -> DeepPixels:
    """Pillow keeps each value's high byte. Decoding again in the opposite byte order gives the low one."""
    if getattr(image, "tag_v2", {}).get(_PLANAR) == 2:
        raise ValueError("16-bit colour in separate planes is not supported; save it interleaved or as PNG")
    channels, _, order = raw_mode(image).partition(";16")

    def decoded_as(mode: str) -> np.ndarray:
        with Image.open(io.BytesIO(content), formats=[str(image.format)]) as again:
            if channels == "LA":
                again._mode = "RGBA"  # four bytes per pixel, whichever mode Pillow chose
            _unpack_as(again, mode)
            return np.asarray(again)

    if channels == "LA":
        return from_array(decoded_as("RGBA").view(">u2"))
    big_endian = order == "B" or (order == "N" and sys.byteorder == "big")
    first, second = (decoded_as(f"{channels.upper()};16{end}").astype(np.uint16) for end in "BL")
    array = first << 8 | second if big_endian else second << 8 | first
    pixels = from_array(array, image.info.get("transparency"))
    if channels == "RGBa" and pixels.opacity is not None:  # premultiplied
        return DeepPixels(np.rint(pixels.values / pixels.opacity.clip(1 / 65535)), pixels.opacity)
    return pixels


def _is_unloaded(image: Image.Image) -> bool:
    return isinstance(image, ImageFile.ImageFile) and bool(image.tile)


def raw_mode(image: Image.Image) -> str:
    """How the file lays out its pixels, in Pillow's terms; empty once they are loaded."""
    arguments = image.tile[0].args if isinstance(image, ImageFile.ImageFile) and image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _unpack_as(image: Image.Image, mode: str) -> None:
    assert isinstance(image, ImageFile.ImageFile)
    image.tile = [
        tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode) for tile in image.tile
    ]
