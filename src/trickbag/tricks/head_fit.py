"""Fit a new classifier head before fine-tuning, so that no random head disturbs the pretrained layers."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ._matmul import matmul

HEAD_FIT_IMAGES = 2048  # About as many as it repays.
_RIDGES = (0.1, 0.3, 1.0, 3.0)


def fit_head(
    features: Tensor, targets: Tensor, weights: Tensor | None = None, ridge: float = 30.0
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a softmax regression from (N, D) features to (N, K) targets.

    `weights` says how much each image counts. The penalty is `ridge` / 2 times the squared weight, against
    the summed loss, on features scaled to unit variance.
    """
    features = features.detach().float()
    standard = features - (mean := features.mean(0))
    scale = standard.norm(dim=1).square().mean().div(len(mean)).sqrt().clamp(min=1e-6)
    standard /= scale
    shares = torch.ones_like(standard[:, 0]) if weights is None else weights
    shares = shares[:, None] / len(standard)
    weight, bias = standard.new_zeros(targets.shape[1], standard.shape[1]), standard.new_zeros(targets.shape[1])
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=40, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        logs, decay = (matmul(standard, weight.T) + bias).log_softmax(1), ridge / len(standard)
        errors = (logs.exp() * targets.sum(1, keepdim=True) - targets) * shares
        weight.grad, bias.grad = matmul(errors.T, standard).add_(weight, alpha=decay), errors.sum(0)
        return decay / 2 * weight.square().sum() - (logs * targets * shares).sum()

    optimizer.step(objective)
    fitted = weight / scale
    return fitted, bias - fitted @ mean


class LeaveOneOut(NamedTuple):
    errors: Tensor  # For each image, the probability given to other classes than its own.
    top1: float  # In percent.
    ridge: float  # The best penalty, for features whose rows have a mean squared length of 1.


def leave_one_out(gram: Tensor, labels: Tensor) -> LeaveOneOut:
    """Predict each image by ridge regression on all the others, in closed form from the (N, N) products of features."""
    gram, labels = gram.float().cpu(), labels.cpu().unique(return_inverse=True)[1]
    values, vectors = torch.linalg.eigh(gram / gram.diagonal().mean().clamp(min=1e-12) + 1)  # The 1 is the bias.
    targets = F.one_hot(labels).float()
    shrinking = 1 / (values.clamp(min=0) + torch.tensor(_RIDGES)[:, None])
    residuals = vectors @ (shrinking[:, :, None] * (vectors.T @ targets)) / (shrinking @ vectors.square().T)[:, :, None]
    best = int(residuals.square().sum((1, 2)).argmin())
    scores = targets - residuals[best]
    sharpness = min(2 ** torch.arange(0, 4.1, 0.25), key=lambda each: F.cross_entropy(scores * each, labels).item())
    errors = 1 - (scores * sharpness).softmax(1)[torch.arange(len(labels)), labels]
    return LeaveOneOut(errors, 100 * (scores.argmax(1) == labels).float().mean().item(), _RIDGES[best])
