"""Training on boxes or masks: a backbone under a head, and windows whose labels move along."""

from abc import abstractmethod
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ... import tricks
from ...deadline import Deadline
from ...models import traits
from ...models.spec import BACKBONE, ModelSpec
from ...models.structure import heads
from ...planning.network import initial_network
from ...planning.start import Start
from ...randomness import stream
from ...recipe import Recipe
from ...report.run import Report
from ...training.setup import Setup
from ...training.task import Task
from .backbone import Backbone
from .batches import DenseBatches, crop_areas, window_size
from .defaults import MAX_DENSE_EPOCHS
from .fpn import FPN, Head, build_fpn
from .report import write_dense_report


class DenseTask(Task):
    batches: DenseBatches
    template: ClassVar[Path]
    class_layers: ClassVar[str]  # Where the layers lie that have rows for each class.
    background_classes: ClassVar[int] = 0  # They come before the data's own in those rows.

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        recipe = self.recipe
        self.size = recipe.size if traits(self.run.spec.name).sized else window_size(recipe.size, recipe.crop_area)
        self.backbone: Any = self.model.get_submodule("backbone.body")

    @classmethod
    @abstractmethod
    def with_head(cls, fpn: FPN, head: Head, class_count: int) -> nn.Module: ...

    @abstractmethod
    def head_loss(self, inputs: Tensor, labels: Tensor, flips: Tensor, step: int) -> Tensor: ...

    @classmethod
    def build_model(cls, spec: ModelSpec, class_count: int, size: tuple[int, int]) -> nn.Module:
        assert spec.head
        fpn = build_fpn(Backbone(spec.build(class_count, size), size), spec.head, size)
        return cls.with_head(fpn, spec.head, class_count)

    @classmethod
    def initial_model(cls, spec: ModelSpec, recipe: Recipe, start: Start | None, classes: list[str]) -> nn.Module:
        backbone = Backbone(initial_network(spec, recipe, start, []).model, recipe.size)
        return cls.with_initial_head(backbone, spec, recipe, start, classes)[0]

    @classmethod
    def with_initial_head(
        cls, backbone: Backbone, spec: ModelSpec, recipe: Recipe, start: Start | None, classes: list[str]
    ) -> tuple[nn.Module, int]:
        """With how many classes kept their rows: a run that is trained further brings its head, by class name."""
        assert spec.head
        model = cls.with_head(build_fpn(backbone, spec.head, recipe.size), spec.head, len(classes))
        first = cls.background_classes
        if not (start and start.metadata and not recipe.backbone):
            return model, 0
        state, before = model.state_dict(), {name: row for row, name in enumerate(start.metadata.classes, first)}
        pairs = [(row, before[name]) for row, name in enumerate(classes, first) if name in before]
        new, old = ([0] * first + [pair[side] for pair in pairs] for side in (0, 1))
        for key in state.keys() & start.tensors.keys():
            if key.startswith(cls.class_layers):
                rows = start.tensors[key].unflatten(0, (first + len(before), -1))[old]
                state[key].unflatten(0, (first + len(classes), -1))[new] = rows
            elif not key.startswith(BACKBONE):
                state[key].copy_(start.tensors[key])
        return model, len(pairs)

    @classmethod
    def cache_zoom(cls, recipe: Recipe) -> float:
        least, most = crop_areas(recipe.crop_area)
        return (most / least) ** 0.25

    @classmethod
    def max_epochs(cls, pretrained: bool) -> float:
        return MAX_DENSE_EPOCHS

    def prepare(self, deadline: Deadline | None = None, is_resumed: bool = False) -> None:
        if self.recipe.freeze:
            self.frozen = tricks.freeze(self.backbone.network, self.backbone.stages[self.recipe.freeze - 1])
        self.auxiliary = tricks.AuxiliaryHead(heads(self.model)[:1] if self.recipe.aux_head else [])

    def write_report(self, report: Report, results: Any) -> None:
        write_dense_report(report, self, results, self.template)

    def batch(self, step: int, progress: float, rows: slice) -> tuple[Tensor, ...]:
        size = tricks.progressive_size(progress, self.size, self.recipe.start_size)
        return *self.batches.augmented(step, size, rows), torch.from_numpy(self.batches.draw(step)[1][rows])

    def loss(self, batch: tuple[Tensor, ...], step: int, rows: slice) -> Tensor:
        images, labels, flips = batch
        with ExitStack() as hooks:
            if self.recipe.dropout:
                hooks.enter_context(heads(self.model)[0].register_forward_pre_hook(partial(self._dropout, step, rows)))
            return self.head_loss(self.inputs(images), labels, flips, step)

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
