"""Compute some layers in another way for a while, without changing the network."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[[Any, Tensor], Tensor]


@contextmanager
def overriding_forward(model: nn.Module, choose: Callable[[nn.Module], Forward | None]) -> Iterator[None]:
    """`choose` gives a layer's forward pass for the block, or None. A layer that an outer block has taken is left."""
    with ExitStack() as undo:
        for layer in model.modules():
            if "forward" not in vars(layer) and (forward := choose(layer)):
                vars(layer)["forward"] = partial(forward, layer)
                undo.callback(delattr, layer, "forward")
        yield


def is_plain_float32(x: Tensor) -> bool:
    """Whether a layer would compute on `x` in float32 on a CPU."""
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
