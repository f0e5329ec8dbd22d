"""Decode each file once, and keep the little that the audit needs of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from PIL import Image

from ..console import progress
from ..data.decode import Unreadable, upright_size
from ..data.preprocess import Preprocess

SIDE = 32
_TINT_SIDE = 4
_BATCH = 1024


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
    pictures = enumerate(Preprocess((SIDE, SIDE), "squash").read(paths))
    with progress("Reading images") as update:
        # In batches: work between single pictures would fight the decoding threads for the interpreter lock.
        for _ in range(0, len(paths), _BATCH):
            batch, pixels = [], []
            for place, picture in islice(pictures, _BATCH):
                batch.append((place, picture))
                if place % 16 == 0:
                    update(place / len(paths))
            start = len(places)
            for place, picture in batch:
                path = paths[place]
                if isinstance(picture, Unreadable):
                    unreadable[path] = str(picture)
                elif size := upright_size(path):
                    sizes[len(places)] = size
                    places.append(place)
                    digests.append(picture.digest)
                    pixels.append(picture.pixels)
                else:
                    unreadable[path] = f"Cannot read {path}: it changed during the check."
            if pixels:
                greys[start : len(places)], tints[start : len(places)] = _greys_and_tints(pixels)
    count = len(places)
    return Thumbnails(places, digests, sizes[:count], greys[:count], tints[:count], unreadable)


def _greys_and_tints(pixels: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    strip = Image.fromarray(np.concatenate(pixels)).convert("YCbCr")
    tints = np.asarray(strip.reduce(SIDE // _TINT_SIDE))[..., 1:]
    return np.asarray(strip)[..., 0].reshape(-1, SIDE, SIDE), tints.reshape(-1, _TINT_SIDE, _TINT_SIDE, 2)
