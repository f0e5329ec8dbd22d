"""Decode each file once, and keep the little that the audit needs of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ..console import progress
from ..data.decode import Unreadable, decode
from ..data.preprocess import Preprocess
from ..data.threads import map_in_threads

SIDE = 32
_TINT_SIDE = 4
_DECODED_SIDE = 48  # At least: large JPEGs are decoded at a fraction of their size.
_BATCH = 1024
_SQUASH = Preprocess((SIDE, SIDE), "squash")


@dataclass(frozen=True)
class Thumbnails:
    """One row for each readable file."""

    places: list[int]  # in the list of paths
    digests: list[bytes]
    sizes: np.ndarray  # (N, 2) the whole image's height and width
    greys: np.ndarray  # (N, SIDE, SIDE) bytes, squashed
    tints: np.ndarray  # (N, 4, 4, 2) bytes: Cb and Cr
    unreadable: dict[str, str]  # a message for each path


def read_thumbnails(paths: Sequence[str]) -> Thumbnails:
    places: list[int] = []
    digests, unreadable = [], {}
    sizes = np.zeros((len(paths), 2), dtype=np.int64)
    greys = np.zeros((len(paths), SIDE, SIDE), dtype=np.uint8)
    tints = np.zeros((len(paths), _TINT_SIDE, _TINT_SIDE, 2), dtype=np.uint8)
    pixels: list[np.ndarray] = []
    with progress("Reading images") as update:
        for place, read in enumerate(map_in_threads(_read, paths)):
            if isinstance(read, str):
                unreadable[paths[place]] = read
            else:
                thumbnail, digest, sizes[len(places)] = read
                places.append(place)
                digests.append(digest)
                pixels.append(thumbnail)
            if pixels and (len(pixels) == _BATCH or place == len(paths) - 1):
                rows = slice(len(places) - len(pixels), len(places))
                greys[rows], tints[rows] = _greys_and_tints(pixels)
                pixels.clear()
            if place % 16 == 0:
                update(place / len(paths))
    count = len(places)
    return Thumbnails(places, digests, sizes[:count], greys[:count], tints[:count], unreadable)


def _read(path: str) -> tuple[np.ndarray, bytes, tuple[int, int]] | str:
    """The thumbnail, the digest and the whole image's shape; or why the file is unreadable."""
    try:
        decoded = decode(path, at_least=_DECODED_SIDE)
    except Unreadable as error:
        return str(error)
    return _SQUASH.view(decoded.image), decoded.digest, decoded.shape


def _greys_and_tints(pixels: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    strip = Image.fromarray(np.concatenate(pixels)).convert("YCbCr")
    tints = np.asarray(strip.reduce(SIDE // _TINT_SIDE))[..., 1:]
    return np.asarray(strip)[..., 0].reshape(-1, SIDE, SIDE), tints.reshape(-1, _TINT_SIDE, _TINT_SIDE, 2)
