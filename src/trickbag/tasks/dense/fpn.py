"""The feature pyramid network (FPN) between a backbone and a detector's or a segmenter's head."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from .backbone import Backbone

Head = dict[str, Any]  # As stored in the model spec: `width`, the FPN's `strides`, and what the task adds.


class FPN(nn.Module):
    """Maps of `width` channels at the given strides, each informed by all later stages."""

    def __init__(self, backbone: Backbone, width: int, strides: tuple[int, ...]) -> None:
        super().__init__()
        self.body, self.out_channels, self.strides = backbone, width, strides
        finest = max((each for each in backbone.strides if each <= strides[0]), default=backbone.strides[0])
        self.first = backbone.strides.index(finest)
        self.source_strides = backbone.strides[self.first :]
        self.laterals = nn.ModuleList(_conv(channels, width, 1) for channels in backbone.channels[self.first :])
        self.outputs = nn.ModuleList(nn.Sequential(*_conv(width, width, 3), nn.ReLU(inplace=True)) for _ in strides)
        self.feature_info = [{"module": f"body.network.{name}"} for name in backbone.stages]  # For `stages`.

    def forward(self, images: Tensor) -> list[Tensor]:
        merged: dict[int, Tensor] = {}
        above = None
        sources = zip(self.source_strides, self.laterals, self.body(images)[self.first :], strict=True)
        for stride, lateral, maps in reversed(list(sources)):
            maps = lateral(maps)
            merged[stride] = above = maps if above is None else maps + _resized(above, maps.shape[2:])
        levels = []
        for stride, output in zip(self.strides, self.outputs, strict=True):
            source = max((each for each in merged if each <= stride), default=min(merged))
            levels.append(output(_resized(merged[source], [-(-side // stride) for side in images.shape[2:]])))
        return levels


def _conv(in_channels: int, channels: int, side: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, channels, side, padding=side // 2, bias=False), nn.BatchNorm2d(channels)
    )


def _resized(maps: Tensor, size: Any) -> Tensor:
    return maps if tuple(size) == maps.shape[2:] else F.interpolate(maps, size, mode="bilinear")


def build_fpn(backbone: Backbone, head: Head, size: tuple[int, int]) -> FPN:
    if (stride := head.get("output_stride")) and max(backbone.strides) > stride:
        backbone.dilate(stride, size)
    return FPN(backbone, head["width"], tuple(head["strides"]))
