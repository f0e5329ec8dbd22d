"""Training a segmenter: its mask in each window, and a cross-entropy for each pixel."""

import zlib
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.annotations.legend import IGNORED, Legend
from ...data.annotations.pixels import class_map
from ...data.batches import BatchSampler
from ...data.dataset import Dataset
from ...deadline import Deadline
from ...recipe import Recipe
from ...training.setup import Setup
from ...training.task import EAGER_STEPS, Compiled
from ..dense.batches import DenseBatches, cell_centres
from ..dense.fpn import FPN, Head
from ..dense.task import DenseTask
from .defaults import SegmentationRules
from .model import FCN

_MIN_SHARE = 1e-3  # A rarer class weighs no more than one of this share.
_MASKS_KEPT = 30_000  # Compressed, each is a few kilobytes.
_MASKS_COUNTED = 64


class MaskBatches(DenseBatches):
    def __init__(self, data: Dataset, recipe: Recipe, device: torch.device, legend: Legend, stride: int) -> None:
        super().__init__(data, recipe, device)
        self.sampler = BatchSampler(self.labels, recipe.batch_size, recipe.seed)  # --balance weighs pixels instead.
        self.legend, self.stride = legend, stride
        self._packed = lru_cache(_MASKS_KEPT)(self._pack)

    def labels_in(self, chosen: np.ndarray, windows: np.ndarray, size: tuple[int, int]) -> Tensor:
        """The class of the pixel nearest to the centre of each `stride` x `stride` cell."""
        cells = [-(-side // self.stride) for side in size]
        labels = np.empty((len(chosen), *cells), dtype=np.uint8)
        centres = zip(*(cell_centres(windows, axis, cells[axis]) for axis in (0, 1)), strict=True)
        for row, (number, (down, across)) in enumerate(zip(chosen, centres, strict=True)):
            mask = self._mask(number)
            lines = mask.take((down * len(mask)).astype(int), 0, mode="clip")
            labels[row] = lines.take((across * mask.shape[1]).astype(int), 1, mode="clip")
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


class Segmentation(DenseTask):
    rules, head_title, template = SegmentationRules(), "an FCN", Path(__file__).with_name("segmentation.html")
    class_layers = "classifier."
    batches: MaskBatches

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        legend, head = setup.index.legend, self.run.spec.head
        assert legend is not None
        assert head is not None
        self.batches = MaskBatches(self.data, self.recipe, self.hardware.device, legend, head["strides"][0])
        self.compiled = Compiled(self.model, cuda_graphs=False) if self.recipe.compile else None
        self.weights: Tensor | None = None  # Of each class's pixels in the loss.

    @classmethod
    def with_head(cls, fpn: FPN, head: Head, class_count: int) -> nn.Module:
        return FCN(fpn, class_count)

    def prepare(self, deadline: Deadline | None = None, is_resumed: bool = False) -> None:
        super().prepare(deadline, is_resumed)
        if self.recipe.balance:
            counts = self.batches.pixel_counts()
            shares = np.maximum(counts / max(1, counts.sum()), _MIN_SHARE)
            weights = shares**-self.recipe.balance
            self.weights = torch.tensor(weights / (weights @ shares), dtype=torch.float32, device=self.hardware.device)

    def head_loss(self, inputs: Tensor, labels: Tensor, flips: Tensor, step: int) -> Tensor:
        """Over all pixels, the ignored ones too: the parts of a batch then add up, and an ignored crop gives 0."""
        logits = (self.compiled if self.compiled and step >= EAGER_STEPS else self.model)(inputs)
        logits = self.choose_head(logits, flips).float()
        # PyTorch's smoothing gives eps / K to every class; the paper's gives eps / (K - 1) to each wrong one.
        smoothing = min(1.0, self.recipe.label_smoothing * logits.shape[1] / (logits.shape[1] - 1))
        return F.cross_entropy(
            logits, labels, self.weights, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing
        ).mean()
