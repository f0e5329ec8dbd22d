"""Dropout with its own random stream."""

from torch import Tensor

from ._random import Rng, generator, like


def dropout(features: Tensor, p: float, *, rng: Rng = None) -> Tensor:
    """Zero each value with probability `p` and scale the rest by 1 / (1 - p). Call it in training only."""
    kept = generator(rng).random(tuple(features.shape)) >= p
    return features * like(kept, features) / (1 - p)
