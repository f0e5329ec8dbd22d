"""Training-time blocks: sums of linear branches that stand in for one convolution and its batch norm.

None has an activation, and none knows how it is fused: `fuse` finds that in the graph.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Pair = int | tuple[int, int]


def _pair(value: Pair) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else value


def is_narrow_strided_1x1(conv: nn.Conv2d) -> bool:
    """In channels-last on x86, the weight gradient of such a layer writes out of bounds (torch 2.14)."""
    return (conv.kernel_size, conv.padding) == ((1, 1), (0, 0)) and conv.stride != (1, 1) and conv.in_channels < 16


def slice_then_convolve(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """A strided 1x1 convolution, computed without a stride."""
    return F.conv2d(x[..., :: conv.stride[0], :: conv.stride[1]], conv.weight, conv.bias, groups=conv.groups)


class Branch(nn.Module):
    """A convolution, then batch norm if `norm`. Negative padding crops the input."""

    def __init__(self, block: "BranchBlock", kernel_size: tuple[int, int], norm: bool, bias: bool = False) -> None:
        super().__init__()
        # A smaller kernel needs less padding to stay centred on the block's window.
        axes = zip(block.padding, block.kernel_size, kernel_size, block.dilation, strict=True)
        rows, columns = (side - (whole - own) // 2 * dilation for side, whole, own, dilation in axes)
        self.crop = (max(-rows, 0), max(-columns, 0))
        self.conv = nn.Conv2d(
            block.in_channels,
            block.out_channels,
            kernel_size,
            block.stride,
            (max(rows, 0), max(columns, 0)),
            block.dilation,
            block.groups,
            bias,
            block.padding_mode,
        )
        self.bn = nn.BatchNorm2d(block.out_channels) if norm else None

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = self.crop
        if rows or columns:
            x = x[..., rows : -rows or None, columns : -columns or None]
        is_unsafe = torch.is_grad_enabled() and is_narrow_strided_1x1(self.conv)
        x = slice_then_convolve(self.conv, x) if is_unsafe else self.conv(x)
        return x if self.bn is None else self.bn(x)


class BranchBlock(nn.Module):
    """What the blocks share: the arguments of `nn.Conv2d`, and the main branch with the full kernel.

    Kernel sides are odd. Padding defaults to what keeps the size at stride 1. `main_norm=False` leaves out
    the main branch's batch norm.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair = 3,
        stride: Pair = 1,
        padding: Pair | None = None,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = False,
        padding_mode: Any = "zeros",
        main_norm: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = _pair(kernel_size), _pair(stride), _pair(dilation)
        if any(side % 2 == 0 for side in self.kernel_size):
            raise ValueError(f"The kernel needs a centre, so its sides must be odd, not {kernel_size}.")
        same = (self.kernel_size[0] // 2 * self.dilation[0], self.kernel_size[1] // 2 * self.dilation[1])
        self.padding, self.padding_mode = same if padding is None else _pair(padding), padding_mode
        self.keeps_shape = in_channels == out_channels and self.stride == (1, 1) and self.padding == same
        self.main = Branch(self, self.kernel_size, main_norm, bias)


class ACNetBlock(BranchBlock):
    """BN(kxk) + BN(1xk) + BN(kx1). Ding et al., "ACNet", 2019."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.row = Branch(self, (1, self.kernel_size[1]), norm=True)
        self.column = Branch(self, (self.kernel_size[0], 1), norm=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x) + self.row(x) + self.column(x)


class RepVGGBlock(BranchBlock):
    """BN(kxk) + BN(1x1) + BN(x), the last where the shape is kept. Ding et al., "RepVGG", 2021."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.point = Branch(self, (1, 1), norm=True)
        self.identity = nn.BatchNorm2d(self.out_channels) if self.keeps_shape else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.main(x) + self.point(x)
        return y if self.identity is None else y + self.identity(x)


class QARepVGGBlock(BranchBlock):
    """BN(BN(kxk) + 1x1 + x), whose fused weights survive int8. Chu et al., "Make RepVGG Greater Again".

    `outer_norm=False` leaves out the last batch norm, for a place where one follows anyway.
    """

    def __init__(self, *args: Any, outer_norm: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.point = Branch(self, (1, 1), norm=False)
        self.bn = nn.BatchNorm2d(self.out_channels) if outer_norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        side = self.point(x) + x if self.keeps_shape else self.point(x)
        return self.bn(self.main(x) + side)
