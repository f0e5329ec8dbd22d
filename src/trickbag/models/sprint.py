"""Sprint: a small family for short runs from scratch.

Its 3x3 convolutions all have stride 1, which Winograd needs, and max-pools do the halving, which learns in fewer
steps than strides do. The first layer is meant to be whitened.
"""

from timm.layers import DropPath
from torch import Tensor, nn

WIDTHS = (16, 24, 32, 48, 64, 96, 128)
_WIDEST_STEM = 32


def _halve() -> nn.MaxPool2d:
    return nn.MaxPool2d(2, ceil_mode=True)


class Stage(nn.Module):
    def __init__(self, in_channels: int, channels: int, drop_path_rate: float) -> None:
        super().__init__()
        self.widen = nn.Sequential(
            nn.Conv2d(in_channels, channels, 3, padding=1, bias=False),
            _halve(),
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
        )
        self.branch = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
            DropPath(drop_path_rate),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.widen(x)
        return x + self.branch(x)


class Sprint(nn.Module):
    """A stem, and three stages of 2, 3 and 4 times `width` channels."""

    def __init__(self, width: int, num_classes: int = 1000, drop_path_rate: float = 0.0) -> None:
        super().__init__()
        channels = [min(width, _WIDEST_STEM), 2 * width, 3 * width, 4 * width]
        self.conv = nn.Conv2d(3, channels[0], 4, 2, 1, bias=False)
        self.maxpool = _halve()
        self.norm = nn.BatchNorm2d(channels[0])
        self.act = nn.ReLU(inplace=True)
        self.stages = nn.Sequential(
            *(Stage(channels[n], channels[n + 1], drop_path_rate * (n + 1) / 3) for n in range(3))
        )
        self.fc = nn.Linear(channels[-1], num_classes)
        self.feature_info = [
            {"num_chs": channels[n], "reduction": 4 * 2**n, "module": module}
            for n, module in enumerate(("act", "stages.0", "stages.1", "stages.2"))
        ]

    def get_classifier(self) -> nn.Module:
        return self.fc

    def forward(self, x: Tensor) -> Tensor:
        x = self.act(self.norm(self.maxpool(self.conv(x))))
        return self.fc(self.stages(x).mean((2, 3)))
