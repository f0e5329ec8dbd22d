"""Winograd's 3x3 convolution, forward and backward, as matrix products.

A tile of m x m outputs takes (m + 2)^2 multiplications for each pair of channels in place of 9 m^2. A CPU without
bfloat16 is bound by those multiplications, and PyTorch has no such kernel for training.
"""

from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)  # Those that round best, in the order that tiles need them.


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


class FixedKernels:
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
