"""The RepMLP block and its networks. Ding et al., "RepMLP", 2021.

A block's fully connected layers tie it to one input size, so each network is built for a size.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import timm
from torch import Tensor, nn

Size = tuple[int, int]


def _conv_bn(inputs: int, outputs: int, kernel: int = 1, groups: int = 1, relu: bool = True) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *([nn.ReLU(inplace=True)] if relu else []))


class RepMLPBlock(nn.Module):
    """Cuts a map of `size` into partitions, and mixes each with a grouped fully connected layer.

    A global perceptron first adds context from the other partitions. Local convolutions run beside the
    fully connected layer while training; `fuse` folds them into it.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        size: Size,
        partition: Size,
        groups: int = 1,
        kernels: Sequence[int] = (1, 3, 5),
    ) -> None:
        super().__init__()
        if size[0] % partition[0] or size[1] % partition[1]:
            raise ValueError(f"Partitions of {partition} do not tile a map of {size}.")
        self.in_channels, self.out_channels, self.partition = in_channels, out_channels, partition
        self.grid = (size[0] // partition[0], size[1] // partition[1])
        context = in_channels * self.grid[0] * self.grid[1]
        self.global_perceptron = None
        if self.grid != (1, 1):
            self.global_perceptron = nn.Sequential(
                nn.AvgPool2d(partition),
                nn.BatchNorm2d(in_channels),
                nn.Flatten(),
                nn.Linear(context, context),
                nn.ReLU(inplace=True),
                nn.Linear(context, context),
            )
        pixels = partition[0] * partition[1]
        self.fc = nn.Conv2d(in_channels * pixels, out_channels * pixels, 1, groups=groups, bias=False)
        nn.init.orthogonal_(self.fc.weight)
        self.fc_bn = nn.BatchNorm1d(out_channels * pixels)
        self.local = nn.ModuleList(_conv_bn(in_channels, out_channels, k, groups, relu=False) for k in kernels)

    def forward(self, x: Tensor) -> Tensor:
        batch, (rows, columns), (height, width) = x.shape[0], self.grid, self.partition
        tiles = x.reshape(batch, self.in_channels, rows, height, columns, width)
        if self.global_perceptron is not None:
            tiles = tiles + self.global_perceptron(x).reshape(batch, self.in_channels, rows, 1, columns, 1)
        tiles = tiles.permute(0, 2, 4, 1, 3, 5).reshape(-1, self.in_channels, height, width)

        mixed = self.fc(tiles.reshape(-1, self.fc.in_channels, 1, 1)).flatten(1)
        mixed = self.fc_bn(mixed).reshape(-1, self.out_channels, height, width)
        for branch in self.local:
            mixed = mixed + branch(tiles)

        mixed = mixed.reshape(batch, rows, columns, self.out_channels, height, width)
        return mixed.permute(0, 3, 1, 4, 2, 5).reshape(batch, self.out_channels, rows * height, columns * width)


class RepMLPResidual(nn.Module):
    """A residual unit: `body`, then a 1x1 convolution from `width` back up to `channels`."""

    def __init__(self, body: Sequence[nn.Module], width: int, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        self.conv = nn.Conv2d(width, channels, 1, bias=False)
        self.bn = nn.BatchNorm2d(channels)
        self.act = nn.ReLU(inplace=True)

    def zero_init_last(self) -> None:
        nn.init.zeros_(self.bn.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(self.body(x))) + x)


class PureMLP(nn.Sequential):
    def get_classifier(self) -> nn.Module:
        return self[-1]


def _activated_block(channels: int, size: Size, partition: Size, groups: int) -> list[nn.Module]:
    kernels = [kernel for kernel in (1, 3, 5, 7) if kernel == 1 or kernel < min(partition)]
    return [RepMLPBlock(channels, channels, size, partition, groups, kernels), nn.ReLU()]


def _resnet50(num_classes: int, size: Size, unit: Callable[[int, Size, Size], nn.Module]) -> nn.Module:
    """ResNet-50 with `unit(channels, map size, partition)` for the stride-1 bottlenecks of c3 and c4."""
    if any(side < 32 or side % 32 for side in size):
        raise ValueError(
            "A RepMLP ResNet takes sizes whose sides are multiples of 32, such as 128, 224 or 320, "
            f"not {size[0]}x{size[1]}."
        )
    network = timm.create_model("resnet50", num_classes=num_classes, zero_init_last=False)
    partition = (size[0] // 32, size[1] // 32)
    for stage, channels, stride in ((network.layer2, 512, 8), (network.layer3, 1024, 16)):
        for at in range(1, len(stage)):
            stage[at] = unit(channels, (size[0] // stride, size[1] // stride), partition)
    return network


def repmlp_res50(num_classes: int = 1000, size: Size = (224, 224)) -> nn.Module:
    """RepMLP-Res50 with the bottleneck unit: 1x1, 3x3, RepMLP, 3x3, 1x1."""

    def unit(channels: int, map_size: Size, partition: Size) -> nn.Module:
        width, narrow = channels // 4, 64  # 2 times narrower in c3, 4 times in c4
        block = _activated_block(narrow, map_size, partition, groups=8)
        body = [_conv_bn(channels, width), _conv_bn(width, narrow, 3), *block, _conv_bn(narrow, width, 3)]
        return RepMLPResidual(body, width, channels)

    return _resnet50(num_classes, size, unit)


def repmlp_res50_light(num_classes: int = 1000, size: Size = (224, 224)) -> nn.Module:
    """RepMLP-Res50 with the light unit: 1x1, RepMLP, 1x1."""

    def unit(channels: int, map_size: Size, partition: Size) -> nn.Module:
        width = channels // 8
        body = [_conv_bn(channels, width), *_activated_block(width, map_size, partition, groups=4)]
        return RepMLPResidual(body, width, channels)

    return _resnet50(num_classes, size, unit)


def repmlp_cifar(num_classes: int = 10, size: Size = (32, 32)) -> nn.Module:
    """The pure MLP: three stages, in each of which two RepMLP blocks lie between three per-pixel layers."""
    if any(side not in (*range(8, 33, 4), 64, 96, 128) for side in size):
        raise ValueError(
            "repmlp_cifar takes sizes whose sides are multiples of 4 from 8 to 32, or 64, 96 or 128, "
            f"not {size[0]}x{size[1]}."
        )
    partition = (min(size[0] // 4, 8), min(size[1] // 4, 8))
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    channels = 3
    for stage, width in enumerate((16, 32, 64)):
        map_size = (size[0] >> stage, size[1] >> stage)
        parts: list[nn.Module] = [*([nn.MaxPool2d(2)] if stage else []), _conv_bn(channels, width)]
        for _ in range(2):
            parts += [*_activated_block(width, map_size, partition, groups=2), _conv_bn(width, width)]
        layers[f"stage{stage + 1}"], channels = nn.Sequential(*parts), width
    layers["flatten"] = nn.Flatten()
    layers["head"] = nn.Linear(channels * map_size[0] * map_size[1], num_classes)
    return PureMLP(layers)
