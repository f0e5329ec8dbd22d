"""Draw rare classes more often."""

import numpy as np


def balanced_weights(labels: np.ndarray, strength: float = 1.0) -> np.ndarray:
    """How often to draw each image in an epoch: its class's size to the power -strength, with mean 1.

    0 keeps the data's proportions; 1 gives every class the same share.
    """
    weights = np.bincount(labels)[labels].astype(float) ** -strength
    return weights / weights.mean()
