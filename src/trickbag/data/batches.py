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


class BatchSampler:
    """Shuffled epochs laid end to end and cut into equal batches: none is short, and no image is dropped."""

    def __init__(self, labels: np.ndarray, batch_size: int, seed: int, balance: float = 0.0) -> None:
        self.count, self.batch_size, self.seed = len(labels), batch_size, seed
        self.weights = balanced_weights(labels, balance)
        self._labels, self._epoch = labels, lru_cache(maxsize=2)(self._shuffle)

    def shares(self, chosen: np.ndarray) -> np.ndarray:
        """Weights for some images, with which each class counts for as much as it does among all."""
        labels = self._labels[chosen]
        return np.bincount(self._labels, self.weights)[labels] / np.bincount(labels)[labels]

    def restrict_to(self, chosen: np.ndarray) -> None:
        """Before the first batch. They must include every class; an epoch stays as long."""
        weights = np.zeros(self.count)
        weights[chosen] = self.shares(chosen)
        self.weights = weights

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
        self.sampler = BatchSampler(self.labels, recipe.batch_size, recipe.seed, recipe.balance)
        self.store, self.rows, self.shapes = split.store, split.rows, split.store.shapes[split.rows]
        self.first_flips = tricks.random_flips(len(split), rng=stream(recipe.seed, "first flips"))
        self.resident = _on_gpu(split, device)

    def draw(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The step's images, and which of them are mirrored."""
        chosen, epochs = self.sampler.batch(step)
        if self.recipe.alternate_flips:
            return chosen, tricks.alternating_flips(self.first_flips[chosen], epochs)
        flips = tricks.random_flips(len(chosen), rng=stream(self.recipe.seed, "flip", step))
        return chosen, flips & self.recipe.flip

    def read_ahead(self, step: int, rows: np.ndarray) -> None:
        if self.resident is None:
            self.store.read_ahead(self.rows[self.sampler.batch(step + 1)[0][rows]])

    def with_color_tricks(
        self, images: Tensor, step: int, part: tuple[int, np.ndarray], spared: np.ndarray | None = None
    ) -> Tensor:
        """With the tricks that need no labels. TrivialAugment, which may change one, leaves out the `spared` images."""
        recipe, rng = self.recipe, partial(stream, self.recipe.seed, step=step)
        if recipe.trivial_augment:
            places = np.arange(len(images)) if spared is None else np.flatnonzero(~spared)
            rows, some = self.upload(torch.from_numpy(places)), (part[0], part[1][places])
            images[rows] = tricks.trivial_augment(images[rows], rng=rng("trivial augment"), part=some)
        if recipe.color_jitter:
            images = tricks.color_jitter(images, recipe.color_jitter, rng=rng("color jitter"), part=part)
        if recipe.pca_noise:
            images = tricks.pca_noise(images, recipe.pca_noise, rng=rng("pca noise"), part=part)
        if recipe.random_erasing:
            images = tricks.random_erasing(images, recipe.random_erasing, rng=rng("erasing"), part=part)
        return images

    def upload(self, tensor: Tensor) -> Tensor:
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def whole_boxes(self, chosen: np.ndarray) -> np.ndarray:
        """The top, left, height and width of each cached image."""
        return np.hstack([np.zeros((len(chosen), 2)), self.shapes[chosen]])

    def cut(self, chosen: np.ndarray, boxes: np.ndarray, flips: np.ndarray, size: tuple[int, int]) -> Tensor:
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
