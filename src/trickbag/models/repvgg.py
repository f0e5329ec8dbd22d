"""The RepVGG networks with two groups, which timm lacks."""

from dataclasses import replace
from typing import Any

from timm.models.byobnet import ByobNet, model_cfgs
from torch import nn

SIZES = ("b1", "b2", "b3")


def repvgg_g2(size: str, **arguments: Any) -> nn.Module:
    """timm's network with four groups, with the same layers in two."""
    config = model_cfgs[f"repvgg_{size}g4"]
    stages = tuple(replace(stage, gs=lambda *place, gs=stage.gs: 2 * gs(*place)) for stage in config.blocks)
    return ByobNet(replace(config, blocks=stages), **arguments)
