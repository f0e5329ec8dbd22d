"""Semantic segmentation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.annotations import IGNORED
from ..data.dense_batches import MaskBatches
from ..hardware import Hardware
from ..models.spec import ModelSpec
from ..recipe import Recipe
from .compiled import EAGER_STEPS, Compiled
from .dense import DenseTask

_MIN_SHARE = 1e-3  # A rarer class weighs no more than one of this share.


class Segment(DenseTask):
    def __init__(self, model: Any, spec: ModelSpec, batches: MaskBatches, recipe: Recipe, hardware: Hardware) -> None:
        super().__init__(model, spec, batches, recipe, hardware)
        self.compiled = Compiled(model, cuda_graphs=False) if recipe.compile else None
        self.weights = None
        if recipe.balance:
            counts = batches.pixel_counts()
            shares = np.maximum(counts / max(1, counts.sum()), _MIN_SHARE)
            weights = shares**-recipe.balance
            self.weights = torch.tensor(weights / (weights @ shares), dtype=torch.float32, device=hardware.device)

    def compare(self, inputs: Tensor, labels: Tensor, flips: Tensor, step: int) -> Tensor:
        """Over all pixels, the ignored ones too: the parts of a batch then add up, and an ignored crop gives 0."""
        logits = (self.compiled if self.compiled and step >= EAGER_STEPS else self.model)(inputs)
        logits = self.choose_head(logits, flips).float()
        # PyTorch's smoothing gives eps / K to every class; the paper's gives eps / (K - 1) to each wrong one.
        smoothing = min(1.0, self.recipe.label_smoothing * logits.shape[1] / (logits.shape[1] - 1))
        return F.cross_entropy(
            logits, labels, self.weights, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing
        ).mean()
