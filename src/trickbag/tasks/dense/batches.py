"""A step's augmented images, with their boxes or masks moved along.

A window is (top, left, height, width) in shares of the frame that prediction sees.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import tricks
from ...data.batches import Batches
from ...data.dataset import Dataset
from ...data.preprocess import PAD_COLOR
from ...randomness import stream
from ...recipe import Recipe

_RANGE_OF_AREAS = 3
_MULTIPLE = 32


def crop_areas(crop_area: float | None) -> tuple[float, float]:
    return crop_area or 1, min(1, _RANGE_OF_AREAS * (crop_area or 1))


def to_multiple(side: float) -> int:
    return max(1, round(side / _MULTIPLE)) * _MULTIPLE


def window_size(size: tuple[int, int], crop_area: float | None) -> tuple[int, int]:
    """What crops are scaled to: a typical crop's own size, so that objects are as large as in prediction."""
    share = math.sqrt(sum(crop_areas(crop_area)) / 2)
    height, width = (min(side, to_multiple(side * share)) for side in size)
    return size if share == 1 else (height, width)


class DenseBatches(Batches):
    def __init__(self, data: Dataset, recipe: Recipe, device: torch.device) -> None:
        super().__init__(data.train, ["", *data.classes], recipe, device)
        self.samples: Any = data.train.samples
        self.classes, self.preprocess = data.classes, data.preprocess

    def augmented(self, step: int, size: tuple[int, int], rows: slice = slice(None)) -> tuple[Tensor, Tensor]:
        chosen, flips = self.draw(step)
        windows = self._windows(step, len(chosen), size)[rows]
        part = len(chosen), np.arange(len(chosen))[rows]
        chosen, flips = chosen[rows], flips[rows]
        images = self.cut(chosen, windows * np.tile(self.shapes[chosen], 2), flips, size)
        self.read_ahead(step, part[1])
        windows[flips, 1] += windows[flips, 3]
        windows[flips, 3] *= -1
        if self.recipe.shift:  # Repeated edges would stretch the objects there beyond their labels.
            down, across = (abs(cell_centres(windows, axis, size[axis]) - 0.5) > 0.5 for axis in (0, 1))
            outside = self.upload(torch.from_numpy(down[:, None, :, None] | across[:, None, None, :]))
            images = torch.where(outside, images.new_tensor(PAD_COLOR).view(3, 1, 1) / 255, images)
        # From here on, windows are in shares of the image itself, which padding may surround.
        places = np.array([self.preprocess.placement(self.samples[number].shape) for number in chosen])
        windows = np.hstack([windows[:, :2] - places[:, :2], windows[:, 2:]]) / np.tile(places[:, 2:], 2)
        return self.with_color_tricks(images, step, part), self.labels_in(chosen, windows, size)

    def labels_in(self, chosen: np.ndarray, windows: np.ndarray, size: tuple[int, int]) -> Tensor:
        """The labels in each image's window, scaled to `size`. A negative width mirrors them."""
        raise NotImplementedError

    def _windows(self, step: int, count: int, size: tuple[int, int]) -> np.ndarray:
        recipe = self.recipe
        frames, (least, most) = np.tile(recipe.size, (count, 1)), crop_areas(recipe.crop_area)
        boxes = np.hstack([np.zeros(frames.shape), frames])
        if least < 1:
            rng = stream(recipe.seed, "crop", step)
            sides = tricks.crop_boxes(frames * most**0.5, least / most, aspect=size[1] / size[0], rng=rng)[:, 2:]
            # Some are drawn beyond the edge and pushed back, or the edges would hardly ever be seen.
            corners = np.clip(rng.uniform(-0.25, 1.25, sides.shape), 0, 1) * (frames - sides)
            boxes = np.hstack([corners, sides])
        if recipe.shift:
            boxes = tricks.shift_boxes(boxes, recipe.shift, rng=stream(recipe.seed, "shift", step))
        return boxes / np.tile(frames, 2)


def cell_centres(windows: np.ndarray, axis: int, count: int) -> np.ndarray:
    """Of `count` equal parts of each window, along one axis."""
    return windows[:, axis, None] + (np.arange(count) + 0.5) / count * windows[:, axis + 2, None]
