"""The one image decoder: training, evaluation and prediction all see what it returns."""

import hashlib
import io
import os
import threading
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from pillow_heif import register_heif_opener

from ..errors import InputError
from . import deep
from .deep import Levels
from .index import MAX_PIXELS, ImageSource, Location
from .scan import FORMAT_NAMES

Header = tuple[tuple[int, int], int]
"""The upright (height, width), and the EXIF orientation."""

Image.init()  # Pillow would load its plug-ins on first use, which is not safe from several threads
register_heif_opener()

_FORMATS: list[str] = [
    name for name in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF") if name in Image.OPEN
]
_DRAFT_ABOVE_PIXELS = 1_000_000
_PNG_TAIL_BYTES = 100_000
_USUAL_QUANTIZATION_STEP = 10.0  # That of JPEG at quality 70, for the lossy formats that do not tell theirs.
_OVERSHOOT = 0.2  # The share by which a sharp resizing filter may leave the range.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Unreadable(InputError):
    """An image that cannot be decoded. The message names it and the cause."""


class Inaccessible(Unreadable):
    """The system would not hand the file over, or lacked the memory. Another try may succeed."""


@dataclass(frozen=True)
class Decoded:
    image: Image.Image  # RGB, upright, composited on white
    digest: bytes  # 16 bytes, equal for equal pictures, whatever `at_least` and `levels` are
    levels: Levels | None  # the range that fits this image's own values; None if it has 8 bits
    reduced_from: tuple[int, int] | None = None
    quantization_step: float = 0.0  # in grey levels, of a lossy file's lower frequencies

    @property
    def shape(self) -> tuple[int, int]:
        """The upright height and width, before any reduction."""
        return self.reduced_from or (self.image.height, self.image.width)


def decode(
    source: Location | os.PathLike | Image.Image | np.ndarray,
    *,
    at_least: int | None = None,
    levels: Levels | None = None,
) -> Decoded:
    """Decode a file, an image source, a PIL image or an array. Safe to call from many threads.

    A JPEG above one megapixel may come back smaller, with a short side of `at_least` or more.
    An image deeper than 8 bits is scaled from `levels`, or else from the range that fits it.
    """
    if isinstance(source, np.ndarray):
        return _decode_array(source, levels)
    if not isinstance(source, str | os.PathLike | Image.Image | ImageSource):
        raise InputError(f"Expected a path, a PIL image or a NumPy array, not {type(source).__name__}.")
    try:
        with _strict_and_quiet:
            if isinstance(source, Image.Image):
                return _decode_borrowed(source, levels)
            if not isinstance(source, str | os.PathLike):
                found = source.read()
                is_a_file = isinstance(found, bytes)
                return _decode_content(found, at_least, levels) if is_a_file else decode(found, levels=levels)
            with open(source, "rb") as file:  # noqa: PTH123 (a Path per call is a cost on tiny images)
                return _decode_content(file.read(), at_least, levels)
    except Exception as error:  # on damaged files, Pillow's plug-ins raise nearly every type
        name = (getattr(source, "filename", "") or "a PIL image") if isinstance(source, Image.Image) else source
        may_pass = isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno)
        raise (Inaccessible if may_pass else Unreadable)(f"Cannot read {name}: {_cause(error)}.") from error


def header(path: str) -> Header | None:
    """Without decoding; None if the file is unreadable."""
    try:
        with _strict_and_quiet, Path(path).open("rb") as file:
            image = _open(file)
            if image.format == "PNG":  # Its EXIF may follow the pixels, where Pillow finds it only by loading them.
                file.seek(max(0, file.seek(0, os.SEEK_END) - _PNG_TAIL_BYTES))
                if b"eXIf" in file.read():
                    image.load()
            return _header(image)
    except Exception:
        return None


def upright_size(image: Location) -> tuple[int, int] | None:
    if isinstance(image, str):
        return found[0] if (found := header(image)) else None
    with suppress(Unreadable):
        return decode(image, at_least=1).shape
    return None


def opened_upright(path: str) -> tuple[Image.Image, str | None]:
    """A file's values as they are stored, without conversion to RGB, and its format."""
    try:
        with _strict_and_quiet, Path(path).open("rb") as file:
            image = _open(file)
            image.load()
            return turned(image, _orientation(image)), image.format
    except Exception as error:
        raise Unreadable(f"Cannot read {path}: {_cause(error)}.") from error


def _open(file: BinaryIO) -> Image.Image:
    image = Image.open(file, formats=_FORMATS)
    _check_size(image)
    return image


def _header(image: Image.Image) -> Header:
    orientation = _orientation(image)
    return image.size if orientation >= 5 else (image.height, image.width), orientation


def _cause(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return f"it is damaged, or not a kind of {FORMAT_NAMES} that can be decoded"
    if isinstance(error, Image.DecompressionBombError):
        return f"it has more than {MAX_PIXELS:,} pixels; scale it down"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    if "truncated" in str(error).lower():
        return "the file is truncated; copy or download it again"
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if not image.width or not image.height:
        raise ValueError("it has no pixels")


def _decode_content(content: bytes, at_least: int | None, levels: Levels | None) -> Decoded:
    if not content:
        raise ValueError("the file is empty")
    image = _open(io.BytesIO(content))
    if deep.is_deep_colour(image):
        pixels = deep.read_deep_colour(image, content)
        if image.format == "PNG":
            image.load()  # its EXIF may follow the pixels
        return _from_deep(pixels, _orientation(image), levels)
    if image.format in ("JPEG", "MPO") and image.width * image.height > _DRAFT_ABOVE_PIXELS:
        shape, _ = _header(image)
        if at_least:
            image.draft(None, (at_least, at_least))
        return Decoded(_upright_rgb(image), _digest(content), None, shape, _quantization_step(image))
    return _decode_opened(image, levels)


def _decode_borrowed(image: Image.Image, levels: Levels | None) -> Decoded:
    """Decode the caller's image, leaving it as it is."""
    _check_size(image)
    if isinstance(image, ImageFile.ImageFile) and image.tile:
        if image.fp is None:
            raise ValueError("its file was closed before the pixels were loaded")
        if image.format in ("PNG", "TIFF") and image.tell() == 0:
            image.fp.seek(0)  # not loaded yet, so 16-bit colour and transparency are still whole
            return _decode_content(image.fp.read(), None, levels)
    image.load()
    return _decode_opened(image, levels)


def _decode_opened(image: Image.Image, levels: Levels | None) -> Decoded:
    if deep.is_deep_grey(image):
        return _from_deep(deep.read_deep_grey(image), _orientation(image), levels)
    rgb = _upright_rgb(image)
    return Decoded(rgb, _digest(b"%dx%d:" % rgb.size, rgb.tobytes()), None, None, _quantization_step(image))


def _quantization_step(image: Image.Image) -> float:
    if table := getattr(image, "quantization", {}).get(0):
        return sum(table[:4] + table[8:12] + table[16:20] + table[24:28]) / 16
    return _USUAL_QUANTIZATION_STEP if image.format in ("WEBP", "AVIF", "HEIF", "GIF") else 0.0


def _decode_array(array: np.ndarray, levels: Levels | None) -> Decoded:
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
        raise Unreadable(
            f"Cannot read an array of shape {array.shape} as an image. "
            "Give height x width, or height x width x 1, 3 or 4 channels."
        )
    if array.dtype == np.uint8:
        return _decode_opened(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array), None)
    if array.dtype.kind != "f" and array.dtype.name != "uint16":
        raise Unreadable(f"Cannot read an array of {array.dtype} as an image. Give uint8, uint16 or floats.")
    pixels = deep.from_array(array)
    return _from_deep(pixels, 1, _levels_of_floats(pixels.values, levels) if array.dtype.kind == "f" else levels)


def _levels_of_floats(values: np.ndarray, levels: Levels | None) -> Levels | None:
    """Floats in memory run from 0 to 1, from 0 to 255, or over a deep model's `levels`, however dark the picture."""
    known = values[np.isfinite(values)]
    low, high = known.min(initial=0), known.max(initial=0)
    if low < -_OVERSHOOT * max(high, 1):
        return levels
    if high > 1 + _OVERSHOOT:
        return levels or ((0, 255) if high <= 255 * (1 + _OVERSHOOT) else None)
    if high == 1 and known.min() == 0 and np.array_equal(known, np.rint(known)):
        raise Unreadable(
            "Cannot read a float array of only 0 and 1, which may be black and white, or almost black. "
            "Give it as uint8, from 0 to 255."
        )
    return 0, 1


def _from_deep(pixels: deep.DeepPixels, orientation: int, levels: Levels | None) -> Decoded:
    fitted = pixels.fitted_levels()
    parts = [f"{pixels.values.shape}{orientation}{pixels.inverted}:".encode(), pixels.values.tobytes()]
    if pixels.opacity is not None and pixels.opacity.min() < 1:
        parts.append(pixels.opacity.tobytes())
    return Decoded(turned(pixels.to_image(levels or fitted), orientation), _digest(*parts), fitted)


def _upright_rgb(image: Image.Image) -> Image.Image:
    _rescale_clear_grey(image)
    image.load()
    orientation = _orientation(image)
    if image.has_transparency_data:
        rgba = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.new("RGB", rgba.size, "white")
        image.paste(rgba, mask=rgba)
    else:
        image = image.convert("RGB")  # A plain copy: a file's image may need its `info` whenever it is used.
    image.info = {}  # Or a second decode would turn it again.
    return turned(image, orientation)


def _rescale_clear_grey(image: Image.Image) -> None:
    """Pillow stretches 2- and 4-bit grey to 8 bits, but not the value that the PNG marks as clear."""
    if image.mode == "L" and "transparency" in image.info:
        stretch = {"L;2": 85, "L;4": 17}.get(deep.raw_mode(image), 1)
        if image.info["transparency"] * stretch <= 255:
            image.info["transparency"] *= stretch


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation still to be applied."""
    if image.format == "TIFF":
        return 1  # Pillow turns these itself
    try:
        # Not `image.getexif()`, which loads the pixels of a PNG.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # damaged EXIF is no reason to lose the picture
        return 1
    return int(orientation) if orientation in _TURNS else 1


def turned(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def _digest(*parts: bytes) -> bytes:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part)
    return hashed.digest()[:16]


class _StrictAndQuiet:
    """While any thread decodes, Pillow refuses truncated files and gives no warnings.

    Both settings are process-wide, so the first thread in sets them and the last one out restores them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads = 0
        self._restore = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._threads:
                self._restore.enter_context(warnings.catch_warnings())
                self._restore.callback(setattr, ImageFile, "LOAD_TRUNCATED_IMAGES", ImageFile.LOAD_TRUNCATED_IMAGES)
                warnings.filterwarnings("ignore", module=r"PIL\.|pillow_heif\.")
                ImageFile.LOAD_TRUNCATED_IMAGES = False
            self._threads += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._threads -= 1
            if not self._threads:
                self._restore.close()


_strict_and_quiet = _StrictAndQuiet()
