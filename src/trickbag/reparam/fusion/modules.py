"""The modules that a fused model may hold besides PyTorch's own."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx import GraphModule


class OtherSize(Exception):
    """The input has a size for which the graph does not hold."""


class SizeCheck(nn.Module):
    def forward(self, value: object, expected: object) -> None:
        if value != expected:
            raise OtherSize


class SizeSwitch(nn.Module):
    """Runs the fused graph where its size checks pass, and the unfused model elsewhere.

    The unfused model follows `.to()` and `deepcopy`, but is no part of `modules()` or the state dict.
    """

    def __init__(self, fused: GraphModule, unfused: nn.Module) -> None:
        super().__init__()
        self.fused = fused
        self._spare = (unfused,)

    def forward(self, x: Tensor | None = None, *more: Tensor, **named: Tensor) -> Any:
        inputs = () if x is None else (x, *more)  # exporters need the first input to be a named parameter
        try:
            return self.fused(*inputs, **named)
        except OtherSize:
            return self._spare[0](*inputs, **named)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._spare[0]._apply(fn)
        return super()._apply(fn, recurse)


class ChannelScale(nn.Module):
    """What is left of merged constant factors and offsets that no layer could take in."""

    def __init__(self, factor: nn.Parameter, shift: nn.Parameter | None) -> None:
        super().__init__()
        self.factor, self.shift = factor, shift

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor if self.shift is None else torch.addcmul(self.shift, x, self.factor)
