"""Shake-Shake 26 2xWd, for 32-pixel images."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..tricks import ShakeShake, he_init

WIDTHS = (32, 64, 96)
_STEM_WIDTH = 16
_BLOCKS_PER_STAGE = 4


class ShiftedShortcut(nn.Module):
    """Two subsampled grids, one pixel apart diagonally, each giving half of the new channels."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.even = nn.Conv2d(in_channels, out_channels // 2, 1, stride, bias=False)
        self.odd = nn.Conv2d(in_channels, out_channels // 2, 1, stride, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(x)
        return self.norm(torch.cat([self.even(x), self.odd(F.pad(x, (-1, 1, -1, 1)))], dim=1))


def _branch(in_channels: int, out_channels: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.ReLU(),
        nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
        nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False),
        nn.BatchNorm2d(out_channels),
    )


class ShakeBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        shape = in_channels, out_channels, stride
        self.branches = ShakeShake(_branch(*shape), _branch(*shape))
        self.shortcut = nn.Identity() if in_channels == out_channels else ShiftedShortcut(*shape)

    def zero_init_last(self) -> None:
        for branch in self.branches.children():
            nn.init.zeros_(list(branch.children())[-1].get_parameter("weight"))

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.branches(x)


class ShakeResNet(nn.Module):
    def __init__(self, width: int, num_classes: int = 10) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, _STEM_WIDTH, 3, 1, 1, bias=False), nn.BatchNorm2d(_STEM_WIDTH))
        self.stages = nn.Sequential()
        self.feature_info = []
        channels = _STEM_WIDTH
        for stage, stride in enumerate((1, 2, 2)):
            wide = width * 2**stage
            rest = (ShakeBlock(wide, wide, 1) for _ in range(_BLOCKS_PER_STAGE - 1))
            self.stages.append(nn.Sequential(ShakeBlock(channels, wide, stride), *rest))
            self.feature_info.append({"num_chs": wide, "reduction": 2**stage, "module": f"stages.{stage}"})
            channels = wide
        self.fc = nn.Linear(channels, num_classes)
        he_init(self)
        nn.init.zeros_(self.fc.bias)

    def get_classifier(self) -> nn.Module:
        return self.fc

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(F.relu(self.stages(self.stem(x))).mean((2, 3)))
