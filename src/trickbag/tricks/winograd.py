"""Give a network's wide 3x3 layers Winograd's convolution, where that is faster."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .overriding import Forward, is_plain_float32, overriding_forward
from .winograd_conv import FixedKernels, winograd_conv2d

_Convolve = Callable[[Tensor, Tensor], Tensor]

_MIN_PIXELS = 400  # In a batch; on fewer, transforming the kernel costs more than the rest saves.


def winograd_share(layer: nn.Module) -> float:
    """About how much of a layer's training time is left with Winograd; 1 where it does not apply or repay."""
    if not isinstance(layer, nn.Conv2d) or type(layer).forward is not nn.Conv2d.forward:
        return 1.0
    shape = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
    spread = (layer.dilation[0],) * 2
    if shape != ((3, 3), (1, 1), spread, spread, 1, "zeros"):
        return 1.0
    # The transforms' cost grows with the channels, and the saving with their product.
    return min(1.0, 0.25 + 17 / layer.in_channels + 17 / layer.out_channels)


def winograd(model: nn.Module, *, fixed_weights: bool = False) -> AbstractContextManager[None]:
    """Within the block, the model's wide 3x3 convolutions use Winograd on float32 batches on a CPU.

    `fixed_weights` promises that no weight changes in the block, so that each kernel is transformed only once.
    """

    def choose(layer: nn.Module) -> Forward | None:
        convolve = FixedKernels() if fixed_weights else winograd_conv2d
        return partial(_forward, convolve) if winograd_share(layer) < 0.9 else None

    return overriding_forward(model, choose)


def _forward(convolve: _Convolve, conv: Any, images: Tensor) -> Tensor:
    # PyTorch's own forward pass is the better of its three, so alone it takes wider layers to beat.
    repays = (torch.is_grad_enabled() and conv.weight.requires_grad) or winograd_share(conv) < 0.6
    if not (is_plain_float32(images) and repays and images.ndim == 4 and images[:, 0].numel() >= _MIN_PIXELS):
        return nn.Conv2d.forward(conv, images)
    rate = conv.dilation[0]
    output = convolve(images, conv.weight) if rate == 1 else _dilated(convolve, images, conv.weight, rate)
    return output if conv.bias is None else output.add_(conv.bias[:, None, None])


def _dilated(convolve: _Convolve, images: Tensor, weight: Tensor, rate: int) -> Tensor:
    """A dilated convolution is a plain one on each of the rate x rate interleaved grids."""
    count, channels, height, width = images.shape
    pixels = F.pad(images.permute(0, 2, 3, 1), (0, 0, 0, -width % rate, 0, -height % rate))
    rows, columns = pixels.shape[1] // rate, pixels.shape[2] // rate
    grids = pixels.reshape(count, rows, rate, columns, rate, channels).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
    output = convolve(grids.permute(0, 3, 1, 2), weight).unflatten(0, (count, rate, rate))
    joined = output.permute(0, 4, 1, 5, 2, 3).reshape(count, rows * rate, columns * rate, -1)
    return joined[:, :height, :width].contiguous().permute(0, 3, 1, 2)
