"""The one place that swaps a layer's kernel: for Winograd, for packed weights, or because PyTorch's own is faulty.

The faults are those of torch 2.14 on x86. No network is changed: its layers' forward passes are replaced for a block.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import tricks
from ..reparam.blocks import is_narrow_strided_1x1, slice_then_convolve
from ..tricks.overriding import Forward, overriding_forward
from .packed import packed_forward


@contextmanager
def fast_kernels(model: nn.Module, winograd: bool = True) -> Iterator[None]:
    """For training and for prediction."""
    with tricks.winograd(model) if winograd else nullcontext(), overriding_forward(model, _workaround):
        yield


def _workaround(layer: nn.Module) -> Forward | None:
    if not isinstance(layer, nn.Conv2d):
        return None
    is_plain = type(layer) is nn.Conv2d
    if is_plain and is_narrow_strided_1x1(layer):
        return slice_then_convolve
    is_depthwise = layer.groups == layer.in_channels > 1
    if (is_depthwise and max(layer.kernel_size) > 3) or layer.stride[1] > 1:
        return _float32_where_needed
    is_pointwise = (layer.kernel_size, layer.padding, layer.stride) == ((1, 1), (0, 0), (1, 1))
    return _batch_as_one_row if is_plain and is_pointwise and layer.groups > 1 else None


def _float32_where_needed(conv: Any, x: Tensor) -> Tensor:
    """In bfloat16, oneDNN leaves the weight gradient partly unwritten if the input is narrower than the stride.

    Its backward pass of a strided or wide depthwise convolution is also 2 to 20 times slower than in float32.
    """
    is_slow = conv.groups == conv.in_channels > 1 and torch.is_grad_enabled() and conv.weight.requires_grad
    if not (is_slow or x.shape[-1] < conv.stride[1]) or not (x.is_cpu and torch.is_autocast_enabled("cpu")):
        return type(conv).forward(conv, x)
    with torch.autocast("cpu", enabled=False):
        return type(conv).forward(conv, x.float()).to(torch.get_autocast_dtype("cpu"))


def _batch_as_one_row(conv: Any, x: Tensor) -> Tensor:
    """A grouped 1x1 on 1x1 maps, RepMLP's fully connected layer, is many times faster as one row of pixels."""
    if x.shape[2:] != (1, 1):
        return nn.Conv2d.forward(conv, x)
    row = x.reshape(1, 1, len(x), -1).permute(0, 3, 1, 2)
    return nn.Conv2d.forward(conv, row).permute(0, 2, 3, 1).reshape(len(x), -1, 1, 1)


@contextmanager
def fixed_weights(model: nn.Module, winograd: bool = True, int8: bool = False) -> Iterator[None]:
    """Within the block no weight may change: each is brought into its fastest form once, and kept."""
    with (
        tricks.winograd(model, fixed_weights=True) if winograd else nullcontext(),
        overriding_forward(model, partial(packed_forward, int8=int8)),
    ):
        yield
