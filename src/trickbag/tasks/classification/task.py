"""Training a classifier: its batches and loss, the passes that come before the first step, and its scores."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ... import tricks
from ...audit import brief
from ...console import note
from ...data.dataset import Split
from ...deadline import Deadline
from ...models.multi_depth import MultiDepth
from ...models.structure import batch_norms, first_convs, heads, stages
from ...randomness import stream
from ...report.run import Report
from ...training.setup import Setup
from ...training.task import EAGER_STEPS, Compiled, Score, Task
from .batches import LabelBatches
from .defaults import MAX_FINE_TUNING_EPOCHS, MAX_SCRATCH_EPOCHS, classification_rules
from .features import Features, first_pass, head_fit_images
from .head import fit_multi_depth_head, logit_adjustment
from .outputs import fit_temperature, scores
from .passes import class_by_class
from .report import BATCH_SHOWN, write_classification_report
from .scoring import quick_logits, scores_quickly, seconds_to_score_quickly
from .search import search
from .split import split_network
from .teacher import Teacher

_PIXELS_TO_WHITEN_ON = 2_000_000


class Classification(Task):
    rules = staticmethod(classification_rules)
    search = staticmethod(search)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        recipe, classes = self.recipe, self.data.classes
        self.batches = LabelBatches(self.data.train, classes, recipe, self.hardware.device)
        self.teacher = Teacher(Path(recipe.teacher), classes, recipe.device) if recipe.teacher else None
        balance = recipe.balance if recipe.depth and recipe.fit_head else 0
        self.adjustment = logit_adjustment(self.batches.labels, len(classes), balance).to(self.hardware.device)
        self.network = self.model  # The part that runs in a step.
        self.features: list[Tensor] = []  # The frozen part's outputs.
        self.feature_rows = np.zeros(0, dtype=int)  # For each image, then for each mirrored.
        self.compiled: Compiled | None = None

    @classmethod
    def max_epochs(cls, pretrained: bool) -> float:
        return MAX_FINE_TUNING_EPOCHS if pretrained else MAX_SCRATCH_EPOCHS

    def notes(self) -> list[str]:
        notes, images = brief(self.data), f"{len(self.data.val):,} validation images"
        return [*notes, f"The teacher scores {self._teacher_top1:.2f}% on the {images}."] if self.teacher else notes

    def prepare(self, deadline: Deadline | None = None, is_resumed: bool = False) -> None:
        recipe, model = self.recipe, self.model
        self.frozen = tricks.freeze(model, stages(model)[recipe.freeze - 1]) if recipe.freeze else []
        if recipe.whiten:
            self._whiten()
        for_head = head_fit_images(recipe, self.batches.class_count) if recipe.fit_head and not is_resumed else 0
        if recipe.cache_features or for_head:
            images = class_by_class(self.batches.labels)
            features = first_pass(
                model, self.run.spec, self.batches, images, for_head, self.hardware, self.setup.features, deadline
            )
            count, wanted = len(features.images), self.image_count if recipe.cache_features else for_head
            self.recipe = replace(recipe, cached_images=count if count < min(wanted, self.image_count) else None)
            if features.of_head is not None:
                self._fit_head(features.images[: len(features.of_head)], features.of_head)
            if recipe.cache_features:
                self._train_on_cache(features)
        self.auxiliary = tricks.AuxiliaryHead(heads(model) if recipe.aux_head else [])
        if recipe.compile:  # A CUDA graph overwrites its gradients, so they cannot be accumulated.
            self.compiled = Compiled(self.network, self.hardware.device.type == "cuda" and recipe.accumulate == 1)

    def splits_over_threads(self) -> bool:
        recipe = self.recipe
        has_shared_state = recipe.dropout or recipe.stochastic_depth or recipe.teacher or recipe.compile
        return bool(recipe.depth) and not has_shared_state and not any(bn.training for bn in batch_norms(self.model))

    def train_mode(self) -> None:
        self.network.train()
        super().train_mode()
        # A multi-depth head is fitted to the features as they are, and new statistics would shift them all.
        for norm in batch_norms(self.model) if self.recipe.depth and self.recipe.pretrained else []:
            norm.eval()

    def batch(self, step: int, progress: float, rows: slice) -> tuple[Tensor, ...]:
        if self.features:
            chosen, flips = (drawn[rows] for drawn in self.batches.draw(step))
            return *self._cached(chosen, flips), self.batches.targets(chosen, flips)
        size = tricks.progressive_size(progress, self.recipe.size, self.recipe.start_size)
        return self.batches.augmented(step, size, rows)

    def loss(self, batch: tuple[Tensor, ...], step: int, rows: slice) -> Tensor:
        *inputs, targets = batch
        with ExitStack() as hooks:
            if self.recipe.dropout:
                rng = stream(self.recipe.seed, "dropout 0", step)
                hooks.enter_context(self._before_head(partial(self._dropout, rows, rng)))
            network = self.compiled if self.compiled and step >= EAGER_STEPS else self.network
            logits = network(*inputs if self.features else map(self.inputs, inputs)).float()
        own, *auxiliary = zip(*(each.split(self.batches.class_count, dim=1) for each in (logits, targets)), strict=True)
        own = own[0] + self.adjustment, own[1]
        if self.teacher and self.recipe.temperature:  # The teacher labels what it sees, mirrored or not.
            loss = tricks.distillation_loss(own[0], self.teacher(inputs[0]), own[1], self.recipe.temperature)
        else:
            loss = F.cross_entropy(*own)
        return loss + F.cross_entropy(*auxiliary[0]) if auxiliary else loss

    def _dropout(self, rows: slice, rng: np.random.Generator, features: Tensor) -> Tensor:
        whole_batch = features.new_ones(self.recipe.batch_size, *features.shape[1:])
        return features * tricks.dropout(whole_batch, self.recipe.dropout, rng=rng)[rows]

    def score(self, split: Split) -> Score:
        """The results are the logits, which calibration and the report need."""
        world, labels = self.hardware.world, split.labels(self.data.classes)
        mine = split.take(world.shard(len(split)))
        is_quick = scores_quickly(self) and len(mine)
        parts = world.all_gather(
            quick_logits(self, mine) if is_quick else self.run.logits(mine.views(), len(mine), "Scoring")
        )
        logits = np.concatenate(parts) if len(parts) > 1 else parts[0]
        samples, groups = 100.0 * (logits.argmax(1) == labels), [sample.group for sample in split.samples]
        return Score(scores(logits, labels), logits, bool(np.isfinite(logits).all()), samples.tolist, groups)

    def seconds_to_score_an_image(self) -> float:
        return seconds_to_score_quickly(self) if scores_quickly(self) else super().seconds_to_score_an_image()

    def score_once(self, views: np.ndarray) -> None:
        fit_temperature(self.run.forward(views), np.zeros(len(views), dtype=int))

    def calibrate(self, score: Score) -> dict[str, Any]:
        temperature = fit_temperature(score.results, self.data.val.labels(self.data.classes))
        self.run.metadata = replace(self.run.metadata, temperature=temperature)
        return {"temperature": temperature} | ({"teacher_top1": self._teacher_top1} if self.teacher else {})

    def write_report(self, report: Report, results: np.ndarray) -> None:
        batch = self.batches.augmented(0, self.recipe.size, slice(BATCH_SHOWN))
        write_classification_report(report, self.run, self.setup.index, self.data, results, batch)

    @cached_property
    def _teacher_top1(self) -> float | None:
        return self.teacher.top1(self.data.val) if self.teacher else None

    def _cached(self, chosen: np.ndarray, flips: np.ndarray) -> list[Tensor]:
        rows = self.batches.upload(torch.from_numpy(self.feature_rows[chosen + flips * self.image_count]))
        taken = (each.index_select(0, rows) for each in self.features)
        return [each.movedim(-1, 1) if each.ndim == 4 else each for each in taken]

    @contextmanager
    def _before_head(self, change: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
        with ExitStack() as hooks:
            for head in heads(self.model):
                hooks.enter_context(head.register_forward_pre_hook(lambda _, inputs: change(inputs[0])))
            yield

    def _whiten(self) -> None:
        count = max(8, _PIXELS_TO_WHITEN_ON // (self.recipe.size[0] * self.recipe.size[1]))
        chosen = stream(self.recipe.seed, "whitening").permutation(self.image_count)[:count]
        images = self.inputs(self.batches.plain(chosen, np.zeros(len(chosen), dtype=bool)))
        tricks.whiten(max(first_convs(self.model), key=lambda conv: conv.weight.numel()), images)

    def _train_on_cache(self, features: Features) -> None:
        count, self.features = len(features.images), features.frozen
        self.network = split_network(self.model, self.recipe.freeze)[1]
        rows = np.zeros(self.image_count, dtype=int)
        rows[features.images] = np.arange(count)
        self.feature_rows = np.concatenate([rows, rows + count])
        if count < self.image_count:
            self.batches.sampler.restrict_to(features.images)
            note(f"Training on {count:,} of the {self.image_count:,} images: there was no time for the others.")

    def _fit_head(self, chosen: np.ndarray, features: Tensor) -> None:
        shares = self.batches.sampler.shares(chosen)
        weights = torch.tensor(shares / shares.mean(), dtype=torch.float32, device=self.hardware.device)
        if isinstance(self.model, MultiDepth):
            fit_multi_depth_head(self.model, features, self.batches.labels[chosen], weights, self.adjustment)
        else:
            weight, bias = tricks.fit_head(features, self.batches.targets(chosen), weights)
            head = heads(self.model)[0]
            head.load_state_dict({"weight": weight.view_as(head.get_parameter("weight")), "bias": bias})
