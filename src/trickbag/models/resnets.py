"""The ResNets that timm lacks, built from timm's parts."""

from typing import Any

import timm
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import nn

DEPTHS = (18, 34, 50, 101, 152)
SLIM_WIDTHS = (24, 32, 48, 64, 96)


def resnet_a(depth: int, **arguments: Any) -> nn.Module:
    """The original: B with each stride back on the bottleneck's first 1x1. Basic blocks have no such 1x1."""
    model = timm.create_model(f"resnet{depth}", **arguments)
    for block in model.modules():
        if isinstance(block, Bottleneck):
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
    return model


def resnet_c(depth: int, **arguments: Any) -> nn.Module:
    """B with a stem of three 3x3 convolutions."""
    return timm.create_model(f"resnet{depth}", stem_width=32, stem_type="deep", **arguments)


def slim_resnet(width: int, **arguments: Any) -> nn.Module:
    """A ResNet-D for short runs from scratch: one block a stage, and widths that add and do not double."""
    channels = tuple(width * stage for stage in (1, 2, 3, 4))
    stem_width = max(8, width // 32 * 8)
    return ResNet(
        BasicBlock,
        (1, 1, 1, 1),
        channels=channels,
        stem_width=stem_width,
        stem_type="deep",
        avg_down=True,
        **arguments,
    )
