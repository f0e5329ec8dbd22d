"""Horizontal flips."""

import numpy as np
import torch
from torch import Tensor

from ._random import Rng, generator


def random_flips(count: int, *, rng: Rng = None) -> np.ndarray:
    """Which of `count` images to mirror: each with probability 0.5."""
    return generator(rng).random(count) < 0.5


def alternating_flips(first_flips: np.ndarray, epoch: int | np.ndarray) -> np.ndarray:
    """Mirror each image the other way than in the epoch before, so that two epochs show both sides."""
    return first_flips ^ (np.asarray(epoch) % 2 == 1)


def flip(images: Tensor, which: np.ndarray | None = None, *, rng: Rng = None) -> Tensor:
    """Mirror the images that `which` marks, by default a random half."""
    chosen = torch.from_numpy(random_flips(len(images), rng=rng) if which is None else which)
    return torch.where(chosen.to(images.device)[:, None, None, None], images.flip(-1), images)
