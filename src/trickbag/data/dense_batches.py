"""A step's augmented images, with their boxes or masks moved along.

A window is (top, left, height, width) in shares of the frame that prediction sees.
"""

import math
import zlib
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import tricks
from ..randomness import stream
from ..recipe import Recipe
from .annotations import IGNORED, Legend
from .annotations.pixels import class_map
from .batches import Batches, BatchSampler
from .dataset import Dataset, Split
from .preprocess import PAD_COLOR

_RANGE_OF_AREAS = 3
_MULTIPLE = 32
_MIN_VISIBLE_SHARE = 0.25
_MASKS_KEPT = 30_000  # Compressed, each is a few kilobytes.
_MASKS_COUNTED = 64


def crop_areas(crop_area: float | None) -> tuple[float, float]:
    return crop_area or 1, min(1, _RANGE_OF_AREAS * (crop_area or 1))


def dense_zoom(crop_area: float | None) -> float:
    """How much the smallest crop is enlarged."""
    least, most = crop_areas(crop_area)
    return (most / least) ** 0.25


def window_size(size: tuple[int, int], crop_area: float | None) -> tuple[int, int]:
    """What crops are scaled to: a typical crop's own size, so that objects are as large as in prediction."""
    share = math.sqrt(sum(crop_areas(crop_area)) / 2)
    height, width = (min(side, max(1, round(side * share / _MULTIPLE)) * _MULTIPLE) for side in size)
    return size if share == 1 else (height, width)


class DenseBatches(Batches):
    def __init__(self, split: Split, data: Dataset, recipe: Recipe, device: torch.device) -> None:
        super().__init__(split, ["", *data.classes], recipe, device)
        self.samples: Any = split.samples
        self.classes, self.preprocess = data.classes, data.preprocess

    def augmented(self, step: int, size: tuple[int, int], rows: slice = slice(None)) -> tuple[Tensor, Tensor]:
        chosen, flips = self.draw(step)
        windows = self._windows(step, len(chosen), size)[rows]
        part = len(chosen), np.arange(len(chosen))[rows]
        chosen, flips = chosen[rows], flips[rows]
        images = self._cut(chosen, windows * np.tile(self.shapes[chosen], 2), flips, size)
        self._read_ahead(step, part[1])
        windows[flips, 1] += windows[flips, 3]
        windows[flips, 3] *= -1
        if self.recipe.shift:  # Repeated edges would stretch the objects there beyond their labels.
            down, across = (abs(_centres(windows, axis, size[axis]) - 0.5) > 0.5 for axis in (0, 1))
            outside = self.upload(torch.from_numpy(down[:, None, :, None] | across[:, None, None, :]))
            images = torch.where(outside, images.new_tensor(PAD_COLOR).view(3, 1, 1) / 255, images)
        # From here on, windows are in shares of the image itself, which padding may surround.
        places = np.array([self.preprocess.placement(self.samples[number].shape) for number in chosen])
        windows = np.hstack([windows[:, :2] - places[:, :2], windows[:, 2:]]) / np.tile(places[:, 2:], 2)
        return self._repainted(images, step, part), self.labels_in(chosen, windows, size)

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


class BoxBatches(DenseBatches):
    def labels_in(self, chosen: np.ndarray, windows: np.ndarray, size: tuple[int, int]) -> Tensor:
        """(N, boxes, 5) on the host: left, top, right, bottom, and the class counted from 1; 0 in unused rows."""
        numbers = {name: number for number, name in enumerate(self.classes, 1)}
        samples = [self.samples[number] for number in chosen]
        labels = np.zeros((len(chosen), max(len(sample.boxes) for sample in samples), 5), dtype=np.float32)
        for row, (sample, window) in enumerate(zip(samples, windows, strict=True)):
            boxes = [box for box in sample.boxes if not box.crowd]
            points = np.array([box.corners for box in boxes]).reshape(-1, 2, 2) / sample.shape[::-1]
            points = np.sort((points - window[1::-1]) / window[:1:-1], axis=1) * size[::-1]
            inside = points.clip(0, size[::-1])
            sides, whole_sides = inside[:, 1] - inside[:, 0], points[:, 1] - points[:, 0]
            is_seen = (sides.prod(1) >= _MIN_VISIBLE_SHARE * whole_sides.prod(1)) & (sides.min(1, initial=1) > 0.1)
            labels[row, : len(boxes), :4] = inside.reshape(-1, 4)
            labels[row, : len(boxes), 4] = is_seen * [numbers[box.label] for box in boxes]
        return torch.from_numpy(labels)


class MaskBatches(DenseBatches):
    def __init__(
        self, split: Split, data: Dataset, recipe: Recipe, device: torch.device, legend: Legend, stride: int
    ) -> None:
        super().__init__(split, data, recipe, device)
        self.order = BatchSampler(self.labels, recipe.batch_size, recipe.seed)  # --balance weighs pixels instead.
        self.legend, self.stride = legend, stride
        self._packed = lru_cache(_MASKS_KEPT)(self._pack)

    def labels_in(self, chosen: np.ndarray, windows: np.ndarray, size: tuple[int, int]) -> Tensor:
        """The class of the pixel nearest to the centre of each `stride` x `stride` cell."""
        cells = [-(-side // self.stride) for side in size]
        labels = np.empty((len(chosen), *cells), dtype=np.uint8)
        centres = zip(*(_centres(windows, axis, cells[axis]) for axis in (0, 1)), strict=True)
        for row, (number, (down, across)) in enumerate(zip(chosen, centres, strict=True)):
            mask = self._mask(number)
            labels[row] = mask.take((down * len(mask)).astype(int), 0, mode="clip").take(
                (across * mask.shape[1]).astype(int), 1, mode="clip"
            )
            labels[row, abs(down - 0.5) > 0.5] = labels[row][:, abs(across - 0.5) > 0.5] = IGNORED
        return self.upload(torch.from_numpy(labels)).long()

    def pixel_counts(self) -> np.ndarray:
        """Of each class, in evenly spaced masks."""
        numbers = range(0, len(self.samples), max(1, len(self.samples) // _MASKS_COUNTED))
        counts = (np.bincount(self._mask(number)[::4, ::4].ravel(), minlength=IGNORED + 1) for number in numbers)
        return np.sum(list(counts), axis=0)[: len(self.classes)]

    def _mask(self, number: int) -> np.ndarray:
        width, packed = self._packed(int(number))
        return np.frombuffer(zlib.decompress(packed), np.uint8).reshape(-1, width)

    def _pack(self, number: int) -> tuple[int, bytes]:
        mask = class_map(self.samples[number], self.legend, self.classes)
        sides = np.minimum(mask.shape, np.array(self.recipe.size) * 3 // 2)
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(mask.shape, sides, strict=True)
        )
        return len(columns), zlib.compress(mask.take(rows, 0).take(columns, 1).tobytes(), 1)


def _centres(windows: np.ndarray, axis: int, count: int) -> np.ndarray:
    """Of `count` equal parts of each window, along one axis."""
    return windows[:, axis, None] + (np.arange(count) + 0.5) / count * windows[:, axis + 2, None]
