"""Other ways to compute the same layers, where PyTorch's CPU kernels are faulty or very slow (torch 2.14, x86)."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ..reparam.blocks import is_narrow_strided_1x1, slice_then_convolve
from ..tricks.overriding import Forward, overriding_forward


def workarounds(model: nn.Module) -> AbstractContextManager[None]:
    return overriding_forward(model, _workaround)


def _workaround(layer: nn.Module) -> Forward | None:
    if not isinstance(layer, nn.Conv2d):
        return None
    is_plain = type(layer) is nn.Conv2d
    if is_plain and is_narrow_strided_1x1(layer):
        return slice_then_convolve
    if layer.stride[1] > 1:
        return _narrow_maps_in_float32
    is_pointwise = (layer.kernel_size, layer.padding, layer.stride) == ((1, 1), (0, 0), (1, 1))
    return _batch_as_one_row if is_plain and is_pointwise and layer.groups > 1 else None


def _narrow_maps_in_float32(conv: Any, x: Tensor) -> Tensor:
    """In bfloat16, oneDNN leaves the weight gradient partly unwritten if the input is narrower than the stride."""
    if x.shape[-1] >= conv.stride[1] or not (x.is_cpu and torch.is_autocast_enabled("cpu")):
        return type(conv).forward(conv, x)
    with torch.autocast("cpu", enabled=False):
        return type(conv).forward(conv, x.float()).to(torch.get_autocast_dtype("cpu"))


def _batch_as_one_row(conv: Any, x: Tensor) -> Tensor:
    """A grouped 1x1 on 1x1 maps, RepMLP's fully connected layer, is many times faster as one row of pixels."""
    if x.shape[2:] != (1, 1):
        return nn.Conv2d.forward(conv, x)
    row = x.reshape(1, 1, len(x), -1).permute(0, 3, 1, 2)
    return nn.Conv2d.forward(conv, row).permute(0, 2, 3, 1).reshape(len(x), -1, 1, 1)
