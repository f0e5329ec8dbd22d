"""The papers' variants of networks that timm has: ResNet-A and C, and RepVGG with two groups."""

from dataclasses import replace
from typing import Any

import timm
from timm.models.byobnet import ByobNet, model_cfgs
from timm.models.resnet import Bottleneck
from torch import nn

DEPTHS = (18, 26, 34, 50, 101, 152)
SIZES = ("b1", "b2", "b3")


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


def repvgg_g2(size: str, **arguments: Any) -> nn.Module:
    """timm's network with four groups, with the same layers in two."""
    config = model_cfgs[f"repvgg_{size}g4"]
    stages = tuple(replace(stage, gs=lambda *place, gs=stage.gs: 2 * gs(*place)) for stage in config.blocks)
    return ByobNet(replace(config, blocks=stages), **arguments)
