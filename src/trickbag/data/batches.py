"""A step's images, sampled and augmented on the training device for the whole batch at once."""

import math
import warnings
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from .. import tricks
from ..randomness import stream
from ..recipe import Recipe
from ..tricks import balanced_weights
from .dataset import Split
from .preprocess import MAX_ZOOM

_SHARE_OF_GPU_MEMORY = 0.25
_UNALTERED_SHARE = 0.3


class BatchSampler:
    """Shuffled epochs laid end to end and cut into equal batches: none is short, and no image is dropped."""

    def __init__(self, labels: np.ndarray, batch_size: int, seed: int, balance: float = 0.0) -> None:
        self.count, self.batch_size, self.seed = len(labels), batch_size, seed
        self.weights = balanced_weights(labels, balance)
        self._epoch = lru_cache(maxsize=2)(self._shuffle)

    def batch(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The step's images, and the epoch that each is drawn for."""
        epochs, places = np.divmod(step * self.batch_size + np.arange(self.batch_size), self.count)
        parts = [self._epoch(int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)]
        return np.concatenate(parts), epochs

    def _shuffle(self, epoch: int) -> np.ndarray:
        rng = stream(self.seed, "order", epoch)
        # Evenly spaced draws along the weights: equal weights give each image exactly once.
        lined_up = rng.permutation(self.count)
        marks = np.arange(self.count) + rng.uniform(0.001, 0.999)
        return rng.permutation(lined_up[np.searchsorted(np.cumsum(self.weights[lined_up]), marks)])


def zoom_for(recipe: Recipe) -> float:
    """How much larger than the input the cache keeps an image, so that small crops stay sharp."""
    return min(MAX_ZOOM, 1 / math.sqrt(recipe.crop_area or 1))


class Batches:
    def __init__(self, split: Split, classes: list[str], recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.device, self.class_count = recipe, device, len(classes)
        self.labels = split.labels(classes)
        self.order = BatchSampler(self.labels, recipe.batch_size, recipe.seed, recipe.balance)
        self.store, self.rows, self.shapes = split.store, split.rows, split.store.shapes[split.rows]
        self.first_flips = tricks.random_flips(len(split), rng=stream(recipe.seed, "first flips"))
        self.resident = _on_gpu(split, device)

    def draw(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The step's images, and which of them are mirrored."""
        chosen, epochs = self.order.batch(step)
        if self.recipe.alternate_flips:
            return chosen, tricks.alternating_flips(self.first_flips[chosen], epochs)
        flips = tricks.random_flips(len(chosen), rng=stream(self.recipe.seed, "flip", step))
        return chosen, flips & self.recipe.flip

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
        if self.resident is None:
            self.store.read_ahead(self.rows[chosen])
        return self._cut(chosen, self._frames(chosen), flips, self.recipe.size)

    def _frames(self, chosen: np.ndarray) -> np.ndarray:
        """The box of each cached image that prediction sees."""
        shapes = self.shapes[chosen]
        if zoom_for(self.recipe) == 1 or self.recipe.resize != "crop":
            return _whole(shapes)
        sides = (shapes / self.recipe.size).min(1, keepdims=True) * self.recipe.size
        return np.hstack([(shapes - sides) / 2, sides])

    def augmented(self, step: int, size: tuple[int, int], rows: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The step's images, from 0 to 1, and their targets.

        With `rows`, only those of the batch. Every draw is made for the whole batch, so parts add up to it.
        """
        recipe, rng = self.recipe, partial(stream, self.recipe.seed, step=step)
        chosen, flips = self.draw(step)
        boxes = _whole(self.shapes[chosen])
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
        images = self._cut(chosen[needed], boxes[needed], flips[needed], size)
        targets = self.targets(chosen[needed], is_altered[needed])
        self._read_ahead(step, needed)
        images = self._repainted(images, step, part)
        if recipe.cutmix and (not recipe.mixup or rng("which mix").random() < 0.5):
            images, targets = tricks.cutmix(images, targets, recipe.cutmix, rng=rng("cutmix"))
        elif recipe.mixup:
            images, targets = tricks.mixup(images, targets, recipe.mixup, rng=rng("mixup"))
        return images[partners:], targets[partners:]

    def _read_ahead(self, step: int, rows: np.ndarray) -> None:
        if self.resident is None:
            self.store.read_ahead(self.rows[self.order.batch(step + 1)[0][rows]])

    def _repainted(self, images: Tensor, step: int, part: tuple[int, np.ndarray]) -> Tensor:
        """With the tricks that need no labels."""
        recipe, rng = self.recipe, partial(stream, self.recipe.seed, step=step)
        if recipe.trivial_augment:
            images = tricks.trivial_augment(images, rng=rng("trivial augment"), part=part)
        if recipe.color_jitter:
            images = tricks.color_jitter(images, recipe.color_jitter, rng=rng("color jitter"), part=part)
        if recipe.pca_noise:
            images = tricks.pca_noise(images, recipe.pca_noise, rng=rng("pca noise"), part=part)
        if recipe.random_erasing:
            images = tricks.random_erasing(images, recipe.random_erasing, rng=rng("erasing"), part=part)
        return images

    def _with_partner(self, rows: slice) -> tuple[np.ndarray, int]:
        """The rows to make, and how many at their front serve only as the first row's partner in mixing."""
        count = self.recipe.batch_size
        start, stop, _ = rows.indices(count)
        partners = int(bool(self.recipe.mixup or self.recipe.cutmix) and stop - start < count)
        return np.arange(start - partners, stop) % count, partners

    def upload(self, tensor: Tensor) -> Tensor:
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def _cut(self, chosen: np.ndarray, boxes: np.ndarray, flips: np.ndarray, size: tuple[int, int]) -> Tensor:
        boxes[flips, 1] += boxes[flips, 3]
        boxes[flips, 3] *= -1
        rows, shapes = self.rows[chosen], self.shapes[chosen]
        if self.resident is None:
            lengths = shapes.prod(1)
            pixels, starts = self.upload(torch.from_numpy(self.store.joined(rows))), np.cumsum(lengths) - lengths
        else:
            pixels, starts = self.resident, self.store.starts[rows]
        return tricks.resample(pixels, starts, shapes, boxes, size).div_(255)


def _on_gpu(split: Split, device: torch.device) -> Tensor | None:
    """All the cached pixels, if they take a small share of a GPU."""
    pixels = split.store.pixels
    if pixels is None or device.type != "cuda":
        return None
    if pixels.nbytes >= torch.cuda.mem_get_info(device)[0] * _SHARE_OF_GPU_MEMORY:
        return None
    if split.store.checked_pixels(split.rows) is None:
        return None
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns of a read-only array, which is only copied.
        return torch.from_numpy(pixels).to(device)


def _whole(shapes: np.ndarray) -> np.ndarray:
    return np.hstack([np.zeros(shapes.shape), shapes])
