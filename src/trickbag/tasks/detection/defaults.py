"""A detector's defaults. Its anchors are fitted to the training boxes as the network will see them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...data.preprocess import Preprocess
from ...hardware import Hardware
from ...planning.budget import Budget
from ...planning.constraints import refuse_options
from ...planning.plan import NetworkChoice
from ...planning.survey import Survey
from ...recipe import Draft
from ..dense.backbone import Backbone
from ..dense.defaults import DenseRules, Size
from ..dense.fpn import Head

_STRIDES = (4, 8, 16, 32, 64)
_SIZES_PER_LEVEL = 2
_IMAGES_MEASURED = 2000
_MIN_BOXES_KEPT = 100  # COCO's
_MIN_BOX = 8  # In pixels; a tenth of the boxes may be smaller.
_UNUSED: dict[str, tuple[Any, str]] = {
    "label_smoothing": (0.0, "Faster R-CNN's losses are not smoothed"),
    "output_stride": (None, "a detector's backbone is not dilated"),
    "compile": (False, "the number of boxes changes in every step"),
}


class DetectionRules(DenseRules):
    images_shown = 2400

    def __call__(self, draft: Draft, budget: Budget, hardware: Hardware) -> NetworkChoice:
        refuse_options(draft, _UNUSED)
        return super().__call__(draft, budget, hardware)

    def head(self, draft: Draft, budget: Budget, backbone: Backbone, name: str, continued: Head | None) -> Head:
        head = detection_head(budget.data.samples, Preprocess(draft.size, draft.resize), draft.head_width or 0)
        return continued | {"most_boxes": max(continued["most_boxes"], head["most_boxes"])} if continued else head

    def min_crop_area(self, draft: Draft) -> float:
        return 0.5  # A box must mostly fit into its window.

    def usable_sizes(self, sizes: list[Size], data: Survey) -> list[Size]:
        """Those at which the objects do not vanish."""
        small = np.quantile(np.sqrt(box_sides(data.samples, Preprocess(sizes[0], "squash")).prod(1)), 0.1)
        return [size for size in sizes if small * size[0] / sizes[0][0] >= _MIN_BOX] or sizes[:1]


def box_sides(samples: Sequence[Any], preprocess: Preprocess) -> np.ndarray:
    """(boxes, 2) heights and widths, in the network's pixels."""
    sides = []
    for sample in samples[:: max(1, len(samples) // _IMAGES_MEASURED)]:
        scale = preprocess.placement(sample.shape)[2:] * preprocess.size / sample.shape
        corners = np.array([box.corners for box in sample.boxes if not box.crowd]).reshape(-1, 4)
        sides.append((corners[:, 2:] - corners[:, :2])[:, ::-1] * scale)
    found = np.concatenate(sides)
    return found if len(found) else np.array([preprocess.size]) / 4


def detection_head(samples: Sequence[Any], preprocess: Preprocess, width: int) -> Head:
    sides = box_sides(samples, preprocess).clip(2)
    small, large = np.quantile(np.sqrt(sides.prod(1)), [0.03, 0.99]) * [1, 1.1]
    # A level serves boxes of about two to eight of its cells.
    finest = 4 if small < 12 else 8
    strides = tuple(stride for stride in _STRIDES if finest <= stride <= max(finest, large / 4))
    sizes = np.geomspace(small, max(large, 1.3 * small), _SIZES_PER_LEVEL * len(strides)).round(1)
    low, middle, high = np.quantile(sides[:, 0] / sides[:, 1], [0.1, 0.5, 0.9])
    ratios = np.round([min(low, middle / 1.25), middle, max(high, middle * 1.25)], 2).clip(0.01)
    counts = [len(sample.boxes) for sample in samples]
    return {
        "width": width,
        "strides": strides,
        "anchor_sizes": sizes.reshape(len(strides), -1).tolist(),
        "anchor_ratios": ratios.tolist(),
        "proposals": int(np.clip(max(width, 4 * np.quantile(counts, 0.75)), 32, 512)),
        "most_boxes": max(_MIN_BOXES_KEPT, 3 * max(counts) // 2),
    }
