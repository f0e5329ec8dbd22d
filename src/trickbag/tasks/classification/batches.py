"""A classifier's batches: crops, flips and mixing, with soft targets."""

import threading
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ... import tricks
from ...data.batches import Batches, zoom_for
from ...randomness import stream

_UNALTERED_SHARE = 0.3
_READING = threading.Lock()  # A store serves one thread at a time.


class LabelBatches(Batches):
    def targets(self, chosen: np.ndarray, is_altered: np.ndarray | None = None) -> Tensor:
        """(N, K). With an auxiliary head (N, 2K): an image that `is_altered` has its target in the second half."""
        labels = self.upload(torch.from_numpy(self.labels[chosen]))
        targets = tricks.smooth_labels(labels, self.class_count, self.recipe.label_smoothing)
        if is_altered is None or not self.recipe.aux_head:
            return targets
        altered = self.upload(torch.from_numpy(is_altered))[:, None]
        return torch.cat([targets * ~altered, targets * altered], dim=1)

    def plain(self, chosen: np.ndarray, flips: np.ndarray) -> Tensor:
        """Images without augmentation, from 0 to 1."""
        with _READING:
            if self.resident is None:
                self.store.read_ahead(self.rows[chosen])
            return self.cut(chosen, self._frames(chosen), flips, self.recipe.size)

    def _frames(self, chosen: np.ndarray) -> np.ndarray:
        """The box of each cached image that prediction sees."""
        shapes = self.shapes[chosen]
        if zoom_for(self.recipe) == 1 or self.recipe.resize != "crop":
            return self.whole_boxes(chosen)
        sides = (shapes / self.recipe.size).min(1, keepdims=True) * self.recipe.size
        return np.hstack([(shapes - sides) / 2, sides])

    def augmented(self, step: int, size: tuple[int, int], rows: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The step's images, from 0 to 1, and their targets.

        With `rows`, only those of the batch. Every draw is made for the whole batch, so parts add up to it.
        """
        recipe, rng = self.recipe, partial(stream, self.recipe.seed, step=step)
        chosen, flips = self.draw(step)
        boxes = self.whole_boxes(chosen)
        if recipe.crop_area and recipe.crop_area < 1:
            aspect = recipe.size[1] / recipe.size[0]
            boxes = tricks.crop_boxes(self.shapes[chosen], recipe.crop_area, aspect=aspect, rng=rng("crop"))
        if recipe.shift:
            boxes = tricks.shift_boxes(boxes, recipe.shift, rng=rng("shift"))
        is_altered = flips
        if recipe.aux_head and recipe.crop:  # Some images stay as they are, for the network's own head.
            share = _UNALTERED_SHARE * (2 if recipe.flip else 1)
            is_altered = flips | (rng("unaltered").random(len(chosen)) >= share)
            boxes[~is_altered] = self._frames(chosen[~is_altered])
        needed, partners = self._with_partner(rows)
        part = len(chosen), needed
        images = self.cut(chosen[needed], boxes[needed], flips[needed], size)
        targets = self.targets(chosen[needed], is_altered[needed])
        self.read_ahead(step, needed)
        spared = ~is_altered[needed] if recipe.aux_head and recipe.crop else None
        images = self.with_color_tricks(images, step, part, spared)
        if recipe.cutmix and (not recipe.mixup or rng("which mix").random() < 0.5):
            images, targets = tricks.cutmix(images, targets, recipe.cutmix, rng=rng("cutmix"))
        elif recipe.mixup:
            images, targets = tricks.mixup(images, targets, recipe.mixup, rng=rng("mixup"))
        return images[partners:], targets[partners:]

    def _with_partner(self, rows: slice) -> tuple[np.ndarray, int]:
        """The rows to make, and how many at their front serve only as the first row's partner in mixing."""
        count = self.recipe.batch_size
        start, stop, _ = rows.indices(count)
        partners = int(bool(self.recipe.mixup or self.recipe.cutmix) and stop - start < count)
        return np.arange(start - partners, stop) % count, partners
