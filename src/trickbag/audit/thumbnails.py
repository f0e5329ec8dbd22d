"""Decode each file once, and keep the little that the audit needs of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ..console import progress
from ..data.decode import Unreadable, upright_size
from ..data.preprocess import Preprocess

SIDE = 32
_TINT_SIDE = 4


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
    with progress("Reading images") as update:
        for place, picture in enumerate(Preprocess((SIDE, SIDE), "squash").read(paths)):
            path, row = paths[place], len(places)
            if isinstance(picture, Unreadable):
                unreadable[path] = str(picture)
            elif not (size := upright_size(path)):
                unreadable[path] = f"Cannot read {path}: it changed during the check."
            else:
                image = Image.fromarray(picture.pixels).convert("YCbCr")
                sizes[row] = size
                greys[row] = np.asarray(image)[..., 0]
                tints[row] = np.asarray(image.reduce(SIDE // _TINT_SIDE))[..., 1:]
                places.append(place)
                digests.append(picture.digest)
            if place % 16 == 0:
                update(place / len(paths))
    count = len(places)
    return Thumbnails(places, digests, sizes[:count], greys[:count], tints[:count], unreadable)
