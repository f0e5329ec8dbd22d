"""Run a network whose weights stay as they are on many batches, as fast as a CPU allows in float32."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .. import tricks
from ..tricks.overriding import Forward, is_plain_float32, overriding_forward

_FEWEST_ROWS = 400  # On fewer, packing a linear layer's weight costs more than it saves.


@contextmanager
def fixed_weights(model: nn.Module, winograd: bool = True) -> Iterator[None]:
    """Within the block no weight may change: each is brought into its fastest form once, and kept."""
    with (
        tricks.winograd(model, fixed_weights=True) if winograd else nullcontext(),
        overriding_forward(model, _packed_linear),
    ):
        yield


def _packed_linear(layer: nn.Module) -> Forward | None:
    """PyTorch's own linear layer packs its weight anew for every batch."""
    if type(layer) is not nn.Linear or not torch.backends.mkldnn.is_available():
        return None
    packed: Tensor | None = None

    def forward(linear: Any, x: Tensor) -> Tensor:
        nonlocal packed
        rows = x[..., 0].numel()
        if torch.is_grad_enabled() or not is_plain_float32(x) or rows < _FEWEST_ROWS:
            return nn.Linear.forward(linear, x)
        if packed is None:
            packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight, rows)
        return torch.ops.mkldnn._linear_pointwise(x, packed, linear.bias, "none", [], "")

    return forward
