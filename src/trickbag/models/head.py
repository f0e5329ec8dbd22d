"""What turns a classifier into a detector or a segmenter. Stored with the model."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from .backbone import Backbone
from .fpn import FPN
from .segmenter import FCN

BACKBONE = "backbone.body.network."  # Where the classifier's weights lie in either.


@dataclass(frozen=True)
class Head:
    task: str
    width: int
    strides: tuple[int, ...]  # Of the pyramid's levels.
    output_stride: int | None = None  # What a segmenter's backbone is dilated to.
    anchor_sizes: tuple[tuple[float, ...], ...] = ()  # For each level.
    anchor_ratios: tuple[float, ...] = ()
    proposals: int = 0
    most_boxes: int = 0

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Head":
        return cls(**{name: _with_tuples(value) for name, value in stored.items()})

    def attach(self, backbone: Backbone, class_count: int, size: tuple[int, int]) -> nn.Module:
        if self.output_stride and max(backbone.strides) > self.output_stride:
            backbone.dilate(self.output_stride, size)
        pyramid = FPN(backbone, self.width, self.strides)
        if self.task == "segment":
            return FCN(pyramid, class_count)
        from .detector import Detector

        return Detector(pyramid, class_count, self.anchor_sizes, self.anchor_ratios, self.proposals, self.most_boxes)


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
