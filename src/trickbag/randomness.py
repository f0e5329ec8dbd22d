"""Randomness as a function of (seed, purpose, step).

Any step can be produced without replaying earlier ones, and switching one trick shifts no other's draws.
"""

import zlib

import numpy as np


def stream(seed: int, purpose: str, step: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), step)))


def torch_seed(seed: int, purpose: str, step: int = 0) -> int:
    """A seed for code that draws from PyTorch's global generator."""
    return int(stream(seed, purpose, step).integers(2**62))
