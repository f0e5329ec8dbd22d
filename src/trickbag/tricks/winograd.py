"""Winograd's 3x3 convolution, forward and backward, as matrix products.

A tile of m x m outputs takes (m + 2)^2 multiplications for each pair of channels in place of 9 m^2. A CPU without
bfloat16 is bound by those multiplications, and PyTorch has no such kernel for training.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .overriding import Forward, is_plain_float32, overriding_forward

_Convolve = Callable[[Tensor, Tensor], Tensor]

_POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)  # Those that round best, in the order that tiles need them.
_FEWEST_PIXELS = 400  # In a batch; on fewer, transforming the kernel costs more than the rest saves.


class _Transforms(NamedTuple):
    tile: tuple[int, int]
    image: Tensor
    kernel: Tensor
    output: Tensor


def _along_one_axis(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Toom-Cook: evaluate polynomials at tile + 1 points and at infinity, multiply, interpolate; transposed."""

    def evaluate(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[: tile + 1], terms, increasing=True), np.eye(terms)[-1]])

    return np.linalg.inv(evaluate(tile + 2)).T, evaluate(3), evaluate(tile).T


@cache
def _transforms(height: int, width: int, dtype: torch.dtype) -> _Transforms:
    rows, columns = (min(range(2, len(_POINTS)), key=lambda m: -(-side // m) * (m + 2)) for side in (height, width))
    pairs = zip(_along_one_axis(rows), _along_one_axis(columns), strict=True)
    return _Transforms((rows, columns), *(torch.tensor(np.kron(*pair), dtype=dtype) for pair in pairs))


def _tiles(padded: Tensor, tile: tuple[int, int], overlap: int) -> Tensor:
    """(N, H, W, C) seen as (N, tile row, tile column, row in tile, column in tile, C)."""
    return padded.unfold(1, tile[0] + overlap, tile[0]).unfold(2, tile[1] + overlap, tile[1]).movedim(3, -1)


def _each(matrix: Tensor, tiles: Tensor) -> Tensor:
    """The matrix times each (place, channel) tile. One small product a tile stays in the cache."""
    return torch.bmm(matrix.expand(len(tiles), -1, -1), tiles)


def _at_each_place(left: Tensor, right: Tensor) -> Tensor:
    """For (place, A, B) and (place, B, C), their products seen as (A, place, C)."""
    return torch.bmm(left, right).transpose(0, 1)


def _cut(images: Tensor, tile: tuple[int, int], border: int) -> Tensor:
    height, width = images.shape[2:]
    padding = (0, 0, border, border + -width % tile[1], border, border + -height % tile[0])
    pixels = images.permute(0, 2, 3, 1)
    return _tiles(F.pad(pixels, padding) if any(padding) else pixels, tile, 2 * border).flatten(3, 4).flatten(0, 2)


def _transformed_kernels(weight: Tensor, transforms: _Transforms) -> Tensor:
    """(place, out, in)"""
    return _each(transforms.kernel, weight.flatten(2).mT).transpose(0, 1)


def _transformed_tiles(images: Tensor, transforms: _Transforms) -> Tensor:
    """(tile, place, in)"""
    return _each(transforms.image, _cut(images, transforms.tile, 1))


def _joined(products: Tensor, transforms: _Transforms, shape: torch.Size) -> Tensor:
    """The output images, from (tile, place, out)."""
    (count, _, height, width), (rows, columns) = shape, transforms.tile
    grid = _each(transforms.output, products).view(count, -(-height // rows), -1, rows, columns, products.shape[2])
    return grid.transpose(2, 3).flatten(3, 4).flatten(1, 2)[:, :height, :width].contiguous().permute(0, 3, 1, 2)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor) -> Tensor:
        ctx.transforms = transforms = _transforms(*images.shape[2:], images.dtype)
        kernels = _transformed_kernels(weight, transforms)
        tiles = _transformed_tiles(images, transforms).transpose(0, 1)
        ctx.save_for_backward(tiles, kernels)
        # Detached, because autograd forbids changing a view that a function returns in place.
        return _joined(_at_each_place(tiles, kernels.mT), transforms, images.shape).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (tiles, kernels), transforms = ctx.saved_tensors, ctx.transforms
        products = _each(transforms.output.T, _cut(gradient, transforms.tile, 0)).transpose(0, 1)
        for_images = for_weight = None
        if ctx.needs_input_grad[0]:
            pieces = _each(transforms.image.T, _at_each_place(products, kernels))
            for_images = _overlap_add(pieces, transforms.tile, gradient.shape)
        if ctx.needs_input_grad[1]:
            for_weight = _each(transforms.kernel.T, _at_each_place(products.mT, tiles)).mT.unflatten(2, (3, 3))
        return for_images, for_weight


def _overlap_add(pieces: Tensor, tile: tuple[int, int], shape: torch.Size) -> Tensor:
    (count, _, height, width), (rows, columns) = shape, tile
    padded = pieces.new_zeros(count, height + -height % rows + 2, width + -width % columns + 2, pieces.shape[-1])
    targets = _tiles(padded, tile, 2)
    pieces = pieces.view(targets.shape)
    # Neighbouring tiles overlap, but within each of these four parts no pixel occurs twice.
    for part in product((slice(rows), slice(rows, None)), (slice(columns), slice(columns, None))):
        targets[..., *part, :].add_(pieces[..., *part, :])
    return padded[:, 1 : height + 1, 1 : width + 1].contiguous().permute(0, 3, 1, 2)


def winograd_conv2d(images: Tensor, weight: Tensor) -> Tensor:
    """`F.conv2d(images, weight, padding=1)` for a 3x3 kernel, to a relative error of about 1e-5 in float32."""
    return _Convolution.apply(images, weight)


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
        convolve = _FixedKernels() if fixed_weights else winograd_conv2d
        return partial(_forward, convolve) if winograd_share(layer) < 0.9 else None

    return overriding_forward(model, choose)


class _FixedKernels:
    """One layer's convolution, with its transformed kernels kept in oneDNN's own layout.

    The products at all places are one 1x1 convolution, with a group for each place, over a row of tiles.
    """

    def __init__(self) -> None:
        self.tile, self.kernels = (0, 0), torch.empty(0)

    def __call__(self, images: Tensor, weight: Tensor) -> Tensor:
        if torch.is_grad_enabled() or not torch.backends.mkldnn.is_available():
            return winograd_conv2d(images, weight)
        transforms = _transforms(*images.shape[2:], images.dtype)
        tiles = _transformed_tiles(images, transforms)
        count, places, channels = tiles.shape
        row, pointwise = tiles.view(1, 1, count, -1).permute(0, 3, 1, 2), ([0, 0], [1, 1], [1, 1], places)
        if transforms.tile != self.tile:
            kernels = _transformed_kernels(weight, transforms).reshape(-1, channels, 1, 1)
            self.kernels = torch.ops.mkldnn._reorder_convolution_weight(kernels, *pointwise, row.shape)
            self.tile = transforms.tile
        products = torch.ops.mkldnn._convolution_pointwise(row, self.kernels, None, *pointwise, "none", [], "")
        return _joined(products.permute(0, 2, 3, 1).reshape(count, places, -1), transforms, images.shape)


def _forward(convolve: _Convolve, conv: Any, images: Tensor) -> Tensor:
    # PyTorch's own forward pass is the better of its three, so alone it takes wider layers to beat.
    repays = (torch.is_grad_enabled() and conv.weight.requires_grad) or winograd_share(conv) < 0.6
    if not (is_plain_float32(images) and repays and images.ndim == 4 and images[:, 0].numel() >= _FEWEST_PIXELS):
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
