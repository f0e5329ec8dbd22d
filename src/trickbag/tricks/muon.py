"""Muon: momentum whose update is made orthogonal."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._matmul import matmul

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ADAMW_UPDATE_RMS = 0.2


def orthogonalize(matrix: Tensor, steps: int = 5) -> Tensor:
    """Keep the singular vectors and bring the singular values near 1, by Newton-Schulz iteration.

    It iterates on the small Gram matrix, so the wide matrix is multiplied twice in all and not twice a step.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, steps).T
    a, b, c = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    gram = matmul(matrix, matrix.T)
    product = None
    for step in range(steps):
        factor = matmul(gram, gram.T).mul_(c).add_(gram, alpha=b)
        factor.diagonal().add_(a)
        product = factor if product is None else matmul(factor, product)
        if step < steps - 1:
            gram = matmul(matmul(factor, gram), factor.T)
    return matrix if product is None else matmul(product, matrix)


def orthogonalizing_work(weight: Tensor) -> int:
    """The multiply-adds that Muon spends on a weight in each step, whatever the batch."""
    short, long = sorted((len(weight), weight[0].numel()))
    return 2 * short**2 * long + 17 * short**3


class Muon(torch.optim.Optimizer):
    """For conv kernels and hidden linear weights; give biases, norms and the head to AdamW.

    Updates are scaled to AdamW's size and decay is decoupled, so both can share one rate and one decay.
    """

    # With this, GradScaler hands over `found_inf` and `grad_scale`, and need not wait for the device.
    _step_supports_amp_scaling = True

    def __init__(self, params: ParamsT, lr: float = 0.01, momentum: float = 0.9, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        if any(parameter.ndim < 2 for group in self.param_groups for parameter in group["params"]):
            raise ValueError("Muon takes matrices and kernels only; give biases and norms to AdamW.")

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, group["lr"], group["momentum"], group["weight_decay"])
        return loss

    def _update(self, weight: Any, lr: float, momentum: float, weight_decay: float) -> None:
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        gradient, goes_ahead = weight.grad, weight.new_ones(())
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            goes_ahead = (found_inf == 0).to(weight.dtype).reshape(())
            gradient = gradient.nan_to_num(0, 0, 0).mul_(goes_ahead)
        if (scale := getattr(self, "grad_scale", None)) is not None:
            gradient = gradient / scale
        velocity = state["momentum_buffer"].lerp_(gradient, (1 - momentum) * goes_ahead)
        # The order of the columns does not matter, and this one needs no copy in channels-last.
        nesterov = gradient.lerp(velocity, momentum).movedim(1, -1)
        update = orthogonalize(nesterov.flatten(1))
        size = _ADAMW_UPDATE_RMS * math.sqrt(max(update.shape))
        weight.mul_(1 - lr * weight_decay * goes_ahead)
        weight.addcmul_(update.reshape(nesterov.shape).movedim(-1, 1), goes_ahead, value=-lr * size)
