"""Dropout, and weight decay that spares biases."""

from typing import Any

from torch import Tensor, nn

from ._random import Rng, generator, like


def dropout(features: Tensor, p: float, *, rng: Rng = None) -> Tensor:
    """Zero each value with probability `p` and scale the rest by 1 / (1 - p). Call it in training only."""
    kept = generator(rng).random(tuple(features.shape)) >= p
    return features * like(kept, features) / (1 - p)


def no_bias_decay(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Optimiser groups that decay conv and linear weights, and no bias, scale or shift.

    Rank decides, not name, so that any norm layer is handled.
    """
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
