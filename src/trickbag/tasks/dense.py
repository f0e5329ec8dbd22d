"""What detection and segmentation have in common."""

from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from .. import tricks
from ..data.dense_batches import DenseBatches, window_size
from ..hardware import Hardware
from ..models import traits
from ..models.spec import ModelSpec, Normalize
from ..models.structure import heads
from ..randomness import stream
from ..recipe import Recipe


class DenseTask:
    def __init__(self, model: Any, spec: ModelSpec, batches: DenseBatches, recipe: Recipe, hardware: Hardware) -> None:
        self.model, self.batches, self.recipe, self.hardware = model, batches, recipe, hardware
        self.image_count = len(batches.labels)
        self.normalize = Normalize(spec).to(hardware.device)
        self.size = recipe.size if traits(spec.name).sized else window_size(recipe.size, recipe.crop_area)
        body = model.backbone.body
        self.frozen = tricks.freeze(body.network, body.stages[recipe.freeze - 1]) if recipe.freeze else []
        self.auxiliary = tricks.AuxiliaryHead(heads(model)[:1] if recipe.aux_head else [])

    def enter_training_mode(self) -> None:
        self.model.train()
        for module in self.frozen:
            module.eval()

    def batch(self, step: int, progress: float, rows: slice) -> tuple[Tensor, ...]:
        size = tricks.progressive_size(progress, self.size, self.recipe.start_size)
        return *self.batches.augmented(step, size, rows), torch.from_numpy(self.batches.draw(step)[1][rows])

    def loss(self, batch: tuple[Tensor, ...], step: int, rows: slice) -> Tensor:
        images, labels, flips = batch
        with ExitStack() as hooks:
            if self.recipe.dropout:
                hooks.enter_context(heads(self.model)[0].register_forward_pre_hook(partial(self._dropout, step, rows)))
            inputs = self.normalize(images).contiguous(memory_format=self.hardware.memory_format)
            return self.compare(inputs, labels, flips, step)

    def compare(self, inputs: Tensor, labels: Tensor, flips: Tensor, step: int) -> Tensor:
        raise NotImplementedError

    def rows_per_image(self, features: Tensor) -> list[int]:
        """How many rows of the head's input belong to each image."""
        return [1] * len(features)

    def choose_head(self, logits: Tensor, flips: Tensor) -> Tensor:
        """The auxiliary head's half of the logits for the mirrored images, and the network's own for the others."""
        if not self.recipe.aux_head:
            return logits
        flips = self.batches.upload(flips.repeat_interleave(torch.tensor(self.rows_per_image(logits))))
        own, mirrored = logits.chunk(2, dim=1)
        return mirrored.where(flips.view(-1, *[1] * (logits.ndim - 1)), own)

    def _dropout(self, step: int, rows: slice, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """Each image has its own stream, so it is dropped alike on any rank and in any part of the batch."""
        rngs = (stream(self.recipe.seed, f"dropout {row}", step) for row in count(rows.start))
        images = zip(inputs[0].split(self.rows_per_image(inputs[0])), rngs, strict=False)
        return torch.cat([tricks.dropout(features, self.recipe.dropout, rng=rng) for features, rng in images])
