"""What detection and segmentation have in common."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor

from .. import tricks
from ..data.dense_batches import DenseBatches, window_size
from ..hardware import Hardware
from ..models import traits
from ..models.anatomy import heads
from ..models.blueprint import Blueprint, Normalize
from ..randomness import stream
from ..recipe import Recipe


class DenseTask:
    def __init__(
        self, model: Any, blueprint: Blueprint, batches: DenseBatches, recipe: Recipe, hardware: Hardware
    ) -> None:
        self.model, self.batches, self.recipe, self.hardware = model, batches, recipe, hardware
        self.image_count = len(batches.labels)
        self.normalize = Normalize(blueprint).to(hardware.device)
        self.size = recipe.size if traits(blueprint.name).sized else window_size(recipe.size, recipe.crop_area)
        body = model.backbone.body
        self.frozen = tricks.freeze(body.network, body.stages[recipe.freeze - 1]) if recipe.freeze else []

    def enter_training_mode(self) -> None:
        self.model.train()
        for module in self.frozen:
            module.eval()

    def batch(self, step: int, progress: float, rows: slice) -> tuple[Tensor, ...]:
        return self.batches.augmented(step, tricks.progressive_size(progress, self.size, self.recipe.start_size), rows)

    def loss(self, batch: tuple[Tensor, ...], step: int, rows: slice) -> Tensor:
        images, labels = batch
        with ExitStack() as hooks:
            if rate := self.recipe.dropout:
                rng, head = stream(self.recipe.seed, f"dropout {rows.start}", step), heads(self.model)[0]
                hooks.enter_context(head.register_forward_pre_hook(lambda _, x: tricks.dropout(x[0], rate, rng=rng)))
            inputs = self.normalize(images).contiguous(memory_format=self.hardware.memory_format)
            return self.compare(inputs, labels, step)

    def compare(self, inputs: Tensor, labels: Tensor, step: int) -> Tensor:
        raise NotImplementedError
