"""Which images each step trains on."""

from functools import lru_cache

import numpy as np

from ..randomness import stream
from ..tricks import balanced_weights


class Order:
    """Shuffled epochs laid end to end and cut into equal batches: none is short, and no image is dropped."""

    def __init__(self, labels: np.ndarray, batch_size: int, seed: int, balance: float = 0.0) -> None:
        self.count, self.batch_size, self.seed = len(labels), batch_size, seed
        self.weights = balanced_weights(labels, balance)
        self._epoch = lru_cache(maxsize=2)(self._shuffle)

    def batch(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The step's images, and the epoch that each is drawn for."""
        epochs, places = np.divmod(step * self.batch_size + np.arange(self.batch_size), self.count)
        parts = [self._epoch(int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)]
        return np.concatenate(parts), epochs

    def _shuffle(self, epoch: int) -> np.ndarray:
        rng = stream(self.seed, "order", epoch)
        # Evenly spaced draws along the weights: equal weights give each image exactly once.
        lined_up = rng.permutation(self.count)
        marks = np.arange(self.count) + rng.uniform(0.001, 0.999)
        return rng.permutation(lined_up[np.searchsorted(np.cumsum(self.weights[lined_up]), marks)])
