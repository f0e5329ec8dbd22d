"""Shake-Shake: a random blend of two branches, blended anew for the gradient."""

from typing import Literal

import torch
from torch import Tensor, nn

Forward = Literal["shake", "even"]
Backward = Literal["shake", "even", "keep"]
Level = Literal["image", "batch"]


def shake_shake(
    first: Tensor,
    second: Tensor,
    *,
    training: bool = True,
    forward: Forward = "shake",
    backward: Backward = "shake",
    level: Level = "image",
) -> Tensor:
    """alpha * first + (1 - alpha) * second, whose gradient uses beta in the place of alpha.

    "shake" draws from U(0, 1), "even" is 0.5 and "keep" is beta = alpha. Outside training both are 0.5.
    """
    if not training:
        return (first + second) * 0.5
    shapes = {"image": (len(first), *[1] * (first.ndim - 1)), "batch": (1,) * first.ndim}
    # Both are always drawn, so that changing one mode leaves the other's numbers as they were.
    drawn = torch.rand((2, *shapes[level]), device=first.device).to(first.dtype)
    even = torch.full_like(drawn[0], 0.5)
    alpha = {"shake": drawn[0], "even": even}[forward]
    beta = {"shake": drawn[1], "even": even, "keep": alpha}[backward]
    difference = first - second
    return torch.addcmul(torch.addcmul(second, beta, difference), alpha - beta, difference.detach())


class ShakeShake(nn.Module):
    """Any two branches with equal output shapes, joined by `shake_shake`."""

    def __init__(
        self,
        first: nn.Module,
        second: nn.Module,
        forward: Forward = "shake",
        backward: Backward = "shake",
        level: Level = "image",
    ) -> None:
        super().__init__()
        self.first, self.second = first, second
        self.forward_mode, self.backward_mode, self.level = forward, backward, level

    def forward(self, x: Tensor) -> Tensor:
        return shake_shake(
            self.first(x),
            self.second(x),
            training=self.training,
            forward=self.forward_mode,
            backward=self.backward_mode,
            level=self.level,
        )
