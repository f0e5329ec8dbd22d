"""Training a classifier: its batches and loss, the passes that come before the first step, and its scores."""

import time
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
from ...console import progress
from ...data.dataset import Split
from ...deadline import Deadline
from ...inference.predictor import CPU_PIXELS_PER_BATCH
from ...models.kernels import fixed_weights
from ...models.structure import first_convs, heads, stages
from ...randomness import stream
from ...report.run import Report
from ...training.setup import Setup
from ...training.task import EAGER_STEPS, Compiled, Score, Task
from ...tricks.head_fit import HEAD_FIT_IMAGES
from .batches import LabelBatches
from .defaults import MAX_FINE_TUNING_EPOCHS, MAX_SCRATCH_EPOCHS, classification_rules
from .outputs import fit_temperature, scores
from .report import BATCH_SHOWN, write_classification_report
from .teacher import Teacher

_HEAD_FIT_IMAGES_PER_CLASS = 10
_PIXELS_TO_WHITEN_ON = 2_000_000


class Classification(Task):
    rules = staticmethod(classification_rules)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        recipe, classes = self.recipe, self.data.classes
        self.batches = LabelBatches(self.data.train, classes, recipe, self.hardware.device)
        self.teacher = Teacher(Path(recipe.teacher), classes, recipe.device) if recipe.teacher else None
        self.network = self.model  # The part that runs in a step.
        self.features: Tensor | None = None  # The frozen part's output for each image, then for each mirrored.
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
        if recipe.cache_features:
            self._cache_features(deadline)
        if recipe.fit_head and not is_resumed:
            self._fit_head(deadline)
        self.auxiliary = tricks.AuxiliaryHead(heads(model) if recipe.aux_head else [])
        if recipe.compile:  # A CUDA graph overwrites its gradients, so they cannot be accumulated.
            self.compiled = Compiled(self.network, self.hardware.device.type == "cuda" and recipe.accumulate == 1)

    def train_mode(self) -> None:
        self.network.train()
        super().train_mode()

    def batch(self, step: int, progress: float, rows: slice) -> tuple[Tensor, ...]:
        if self.features is not None:
            chosen, flips = (drawn[rows] for drawn in self.batches.draw(step))
            return self._cached(chosen, flips), self.batches.targets(chosen, flips)
        size = tricks.progressive_size(progress, self.recipe.size, self.recipe.start_size)
        return self.batches.augmented(step, size, rows)

    def loss(self, batch: tuple[Tensor, ...], step: int, rows: slice) -> Tensor:
        inputs, targets = batch
        with ExitStack() as hooks:
            if self.recipe.dropout:
                rng = stream(self.recipe.seed, "dropout 0", step)
                hooks.enter_context(self._before_head(partial(self._dropout, rows, rng)))
            network = self.compiled if self.compiled and step >= EAGER_STEPS else self.network
            logits = network(inputs if self.features is not None else self.inputs(inputs)).float()
        own, *auxiliary = zip(*(each.split(self.batches.class_count, dim=1) for each in (logits, targets)), strict=True)
        if self.teacher and self.recipe.temperature:  # The teacher labels what it sees, mirrored or not.
            loss = tricks.distillation_loss(own[0], self.teacher(inputs), own[1], self.recipe.temperature)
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
        parts = world.all_gather(self.run.logits(mine.views(), len(mine), "Scoring"))
        logits = np.concatenate(parts) if len(parts) > 1 else parts[0]
        samples, groups = 100.0 * (logits.argmax(1) == labels), [sample.group for sample in split.samples]
        return Score(scores(logits, labels), logits, bool(np.isfinite(logits).all()), samples.tolist, groups)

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

    def _cached(self, chosen: np.ndarray, flips: np.ndarray) -> Tensor:
        assert self.features is not None
        rows = self.batches.upload(torch.from_numpy(chosen + flips * self.image_count))
        return self.features.index_select(0, rows).movedim(-1, 1)

    @contextmanager
    def _before_head(self, change: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
        with ExitStack() as hooks:
            for head in heads(self.model):
                hooks.enter_context(head.register_forward_pre_hook(lambda _, inputs: change(inputs[0])))
            yield

    @contextmanager
    def _inference_batches(
        self, chosen: np.ndarray, title: str, deadline: Deadline | None
    ) -> Iterator[Iterator[np.ndarray]]:
        """The images in batches, with the network in eval mode and no gradients."""
        height, width = self.recipe.size
        group = self.recipe.batch_size // self.recipe.accumulate
        group = group if self.hardware.is_gpu else max(1, CPU_PIXELS_PER_BATCH // (height * width))
        self.model.eval()
        self.network.eval()
        with (
            torch.no_grad(),
            fixed_weights(self.model, self.recipe.winograd),
            self.hardware.autocast(self.recipe.precision),
            progress(title, deadline) as update,
        ):

            def groups() -> Iterator[np.ndarray]:
                for start in range(0, len(chosen), group):
                    yield chosen[start : start + group]
                    update(min(1, (start + group) / len(chosen)))

            yield groups()

    def _whiten(self) -> None:
        count = max(8, _PIXELS_TO_WHITEN_ON // (self.recipe.size[0] * self.recipe.size[1]))
        chosen = stream(self.recipe.seed, "whitening").permutation(self.image_count)[:count]
        images = self.inputs(self.batches.plain(chosen, np.zeros(len(chosen), dtype=bool)))
        tricks.whiten(max(first_convs(self.model), key=lambda conv: conv.weight.numel()), images)

    def _cache_features(self, deadline: Deadline | None) -> None:
        front, self.network = tricks.split_after(self.model, stages(self.model)[self.recipe.freeze - 1])
        rows = np.arange(self.image_count * (2 if self.recipe.flip else 1))
        started, key = time.monotonic(), (self.recipe.size, self.recipe.resize, self.recipe.crop_fraction, len(rows))
        features: Any = None
        with self._inference_batches(rows, "Computing frozen features", deadline) as groups:
            for group in groups:
                flips, chosen = np.divmod(group, self.image_count)
                output = front(self.inputs(self.batches.plain(chosen, flips > 0))).movedim(1, -1)
                if features is None:
                    self.features = self.setup.features.get(key, output)
                    if self.features is not None:
                        return
                    features = output.new_empty(len(rows), *output.shape[1:])
                features[group[0] : group[-1] + 1] = output
        self.features = features
        self.setup.features.put(key, features, time.monotonic() - started)

    def _fit_head(self, deadline: Deadline | None) -> None:
        labels, class_count = self.batches.labels, self.batches.class_count
        quota = max(_HEAD_FIT_IMAGES_PER_CLASS, HEAD_FIT_IMAGES // class_count)
        shuffled = stream(self.recipe.seed, "head fit").permutation(self.image_count)
        by_class = np.split(shuffled[np.argsort(labels[shuffled], kind="stable")], np.cumsum(np.bincount(labels)))
        chosen = np.concatenate([members[:quota] for members in by_class])
        # Each class counts for as much as it will in training, however many of its images were taken.
        shares = (np.bincount(labels, self.batches.sampler.weights) / np.bincount(labels[chosen]))[labels[chosen]]

        seen: list[Tensor] = []
        with (
            self._before_head(lambda features: seen.append(features.flatten(1).float())),
            self._inference_batches(chosen, "Fitting the head", deadline) as groups,
        ):
            for group in groups:
                unflipped = np.zeros(len(group), dtype=bool)
                if self.features is None:
                    self.network(self.inputs(self.batches.plain(group, unflipped)))
                else:
                    self.network(self._cached(group, unflipped))
        weights = torch.tensor(shares / shares.mean(), dtype=torch.float32, device=self.hardware.device)
        weight, bias = tricks.fit_head(torch.cat(seen), self.batches.targets(chosen), weights)
        head = heads(self.model)[0]
        head.load_state_dict({"weight": weight.view_as(head.get_parameter("weight")), "bias": bias})
