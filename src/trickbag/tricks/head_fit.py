"""Fit a new classifier head before fine-tuning, so that no random head disturbs the pretrained layers."""

import torch
from torch import Tensor
from torch.nn import functional as F

HEAD_FIT_IMAGES = 2048  # About as many as it repays.


def fit_head(
    features: Tensor, targets: Tensor, weights: Tensor | None = None, ridge: float = 30.0
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a softmax regression from (N, D) features to (N, K) targets.

    `weights` says how much each image counts. The penalty is `ridge` / 2 times the squared weight, against
    the summed loss, on features scaled to unit variance.
    """
    features = features.detach().float()
    mean = features.mean(0)
    scale = (features - mean).square().mean().sqrt().clamp(min=1e-6)
    standard = (features - mean) / scale
    shares = torch.ones_like(standard[:, 0]) if weights is None else weights
    weight = standard.new_zeros(targets.shape[1], standard.shape[1], requires_grad=True)
    bias = standard.new_zeros(targets.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=40, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        losses = F.cross_entropy(F.linear(standard, weight, bias), targets, reduction="none")
        loss = (losses @ shares + ridge / 2 * weight.square().sum()) / len(standard)
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    fitted = weight.detach() / scale
    return fitted, bias.detach() - fitted @ mean
