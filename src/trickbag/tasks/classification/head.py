"""Fit a classifier's head to frozen features, and measure from them how good it will be."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ... import tricks
from ...models.multi_depth import MultiDepth
from ...tricks.head_fit import LeaveOneOut, leave_one_out

_EMPHASES = (1.0, 3.0, 9.0)  # On the last stage's own summary, against each other part of the features.
_MAX_HELD_OUT = 640  # Leave-one-out takes the cube of this.
_PENALTY_OF_SOFTMAX = 0.15  # Against that of least squares, whose loss is more curved.
_CONFIDENCE = 0.3  # A head that is sure of every training image leaves the layers below nothing to learn.


def weigh_features(features: Tensor, labels: np.ndarray, sizes: list[list[int]]) -> tuple[Tensor, LeaveOneOut]:
    """A scale for each feature of a multi-depth head, and what leave-one-out scores with it on the first rows."""
    parts = [size for stage in sizes for size in stage]
    scale = torch.cat([_scale(part) for part in features.split(parts, dim=1)])
    some = (features[:_MAX_HELD_OUT] - features[:_MAX_HELD_OUT].mean(0)) * scale
    last = slice(sum(map(sum, sizes[:-1])), sum(map(sum, sizes[:-1])) + sizes[-1][0])
    whole, of_last = some @ some.T, some[:, last] @ some[:, last].T
    known = torch.from_numpy(labels[: len(some)])
    tried = {each: leave_one_out(whole + (each**2 - 1) * of_last, known) for each in _EMPHASES}
    emphasis = min(tried, key=lambda each: tried[each].errors.mean())
    scale[last] *= emphasis
    return scale * (len(scale) / (len(scale) + (emphasis**2 - 1) * sizes[-1][0])) ** 0.5, tried[emphasis]


def _scale(features: Tensor) -> Tensor:
    """To unit variance, but for features that hardly vary: what they show is mostly rounding."""
    variance, mean = torch.var_mean(features, dim=0, correction=0)
    return (variance + 0.05 * variance.mean() + 1e-4 * mean.square().mean() + 1e-12).rsqrt()


def logit_adjustment(labels: np.ndarray, class_count: int, balance: float) -> Tensor:
    """Training adds this to the logits and prediction does not, which favours rare classes (Menon et al., 2021).

    Drawing rare classes more often has only half of its effect on a head that can fit every training image.
    """
    logs = torch.from_numpy(np.bincount(labels, minlength=class_count)).float().clamp(min=1).log()
    return (logs - logs.mean()) * (balance / 2 * _CONFIDENCE)


def fit_multi_depth_head(
    model: MultiDepth, features: Tensor, labels: np.ndarray, weights: Tensor, adjustment: Tensor
) -> None:
    scale, held_out = weigh_features(features, labels, model.sizes)
    model.standardize.load_state_dict({"mean": features.mean(0), "scale": scale})
    targets = F.one_hot(torch.from_numpy(labels), model.head.out_features).to(features)
    ridge = _PENALTY_OF_SOFTMAX * held_out.ridge * len(scale)
    weight, bias = tricks.fit_head(model.standardize(features), targets, weights, ridge)
    model.head.load_state_dict({"weight": weight * _CONFIDENCE, "bias": bias * _CONFIDENCE - adjustment})
