"""Where the tricks get their random numbers."""

import numpy as np
import torch
from torch import Tensor

Rng = np.random.Generator | None
Part = tuple[int, np.ndarray] | None  # The size of a whole batch, and the rows of it that are at hand.


def generator(rng: Rng) -> np.random.Generator:
    return rng or np.random.default_rng(int(torch.randint(2**62, ())))


def rows_of(images: Tensor, part: Part) -> tuple[int, np.ndarray]:
    """How many images to draw for, and which of the draws belong to `images`."""
    return part or (len(images), np.arange(len(images)))


def like(values: np.ndarray, tensor: Tensor) -> Tensor:
    """Numbers drawn on the host, in a tensor's type and on its device, without waiting for that device."""
    return torch.tensor(values, dtype=tensor.dtype).to(tensor.device, non_blocking=tensor.is_cuda)
