"""Random erasing."""

import numpy as np
from torch import Tensor

from ._random import Part, Rng, generator, like, rows_of

_AREA = (0.02, 1 / 3)
_STRETCH = 3.3


def random_erasing(images: Tensor, probability: float = 0.25, *, rng: Rng = None, part: Part = None) -> Tensor:
    """In each image, with `probability`, paint a box of 2% to a third of its area in a random colour."""
    rng = generator(rng)
    count, rows = rows_of(images, part)
    _, channels, *shape = images.shape
    chosen = rng.random(count) < probability
    area = rng.uniform(*_AREA, (count, 1)) * np.prod(shape)
    ratio = _STRETCH ** (rng.uniform(-1, 1, (count, 1)) * [1, -1])
    sides = np.clip(np.round(np.sqrt(area * ratio)), 1, shape).astype(int)
    corners = rng.integers(0, shape - sides + 1)
    colours = like(rng.random((count, channels, 1, 1))[rows], images)
    erased = images.clone()
    for index in np.flatnonzero(chosen[rows]):
        row = rows[index]
        (top, left), (bottom, right) = corners[row], corners[row] + sides[row]
        erased[index, :, top:bottom, left:right] = colours[index]
    return erased
