"""A detector's head, fitted to the training boxes as the network will see them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.preprocess import Preprocess
from ..models.head import Head

_STRIDES = (4, 8, 16, 32, 64)
_SIZES_PER_LEVEL = 2
_IMAGES_MEASURED = 2000
_MIN_BOXES_KEPT = 100  # COCO's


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
    return Head(
        "detect",
        width,
        strides,
        anchor_sizes=tuple(map(tuple, sizes.reshape(len(strides), -1).tolist())),
        anchor_ratios=tuple(ratios.tolist()),
        proposals=int(np.clip(max(width, 4 * np.quantile(counts, 0.75)), 32, 512)),
        most_boxes=max(_MIN_BOXES_KEPT, 3 * max(counts) // 2),
    )
