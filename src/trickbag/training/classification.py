"""A classification run: its plan, its data, its scores and its files."""

import hashlib
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ..console import note
from ..data.batches import Batches, zoom_for
from ..data.dataset import Dataset, Split, prepare
from ..data.index import Index
from ..data.preprocess import Preprocess
from ..deadline import Deadline
from ..hardware import Hardware
from ..planner import Plan, fit_to_image_count, plan
from ..recipe import Choices, Recipe
from ..report import write_run_report
from ..runs import folder as files
from ..runs.card import Card, Fingerprints, Seen, data_identity
from ..runs.classifier import batched
from ..runs.config import save_model
from ..runs.metrics import fit_temperature, scores
from ..runs.run import Run, read_seen
from ..runs.split_file import write_split
from ..tasks.classify import Classify
from ..tasks.teacher import Teacher
from .announce import announce
from .guards import diverged
from .work import TEACHER, Score

_BATCH_SHOWN = 32


class Classification:
    metric = "top1"

    def __init__(self, choices: Choices, index: Index, hardware: Hardware, deadline: Deadline | None) -> None:
        self.choices, self.index, self.hardware = choices, index, hardware
        self.planned = plan(choices, index, hardware, deadline)
        draft = choices.recipe()
        self.teacher = Teacher(Path(draft.teacher), index.classes, draft.device) if draft.teacher else None
        self.known = _already_trained_on(self.planned, self.teacher)
        self.data = data = prepare(
            index,
            _preprocess(draft, self.planned),
            zoom_for(draft),
            draft.val_fraction,
            deadline,
            is_known=lambda digest: digest in self.known,
        )
        self.image_count, self.validation_count, self.test_count = len(data.train), len(data.val), len(data.test)
        fit_to_image_count(choices, self.planned, self.image_count, hardware)
        self.model = hardware.place(self.planned.model)
        self.run = Run(Path(), self.model, self.planned.blueprint, Card(data.classes, data.preprocess))

    def announce(self) -> None:
        announce(self.choices, self.data, self.planned)
        if self.known and (overlap := self._seen.count_trained(self.data.val.digests + self.data.test.digests)):
            note(f"The start or the teacher has learnt {overlap:,} of the scored images: the score will be too high.")
        if self.teacher:
            note(f"The teacher scores {self._teacher_top1:.2f}% on the {len(self.data.val):,} validation images.")

    def inventory(self) -> Iterator[tuple[str, bytes]]:
        if self.teacher:
            with (self.teacher.run.path / files.WEIGHTS).open("rb") as weights:
                yield TEACHER, hashlib.file_digest(weights, "sha256").digest()
        for name, split in _splits(self.data):
            places = {label: ascii((name, label)).encode() for label in self.data.classes}
            for sample, digest in zip(split.samples, split.digests, strict=True):
                yield self.index.relative(sample), digest + places[sample.label]

    def task(self, recipe: Recipe, deadline: Deadline | None, at_most: int | None = None) -> Classify:
        train = self.data.train.where(np.arange(self.image_count) < at_most) if at_most else self.data.train
        self._batches = Batches(train, self.data.classes, recipe, self.hardware.device)
        return Classify(self.model, self.run.blueprint, self._batches, recipe, self.hardware, self.teacher, deadline)

    def seconds_to_score_an_image(self) -> float:
        some = islice(self.data.val.views(), self.choices["batch_size"])
        views = next(batched(some, self.choices["size"], self.run.pixels_a_batch))
        timings = []
        for _ in range(3):
            started = time.monotonic()
            self.run.forward(views)
            timings.append((time.monotonic() - started) / len(views))
        reading = max(split.store.seconds_to_read_an_image() for split in (self.data.val, self.data.test))
        return sorted(timings)[1] + reading

    def score(self, final: bool) -> Score:
        data = self.data
        logits, labels = self._logits(data.val)
        metrics = scores(logits, labels)
        if final:
            if not np.isfinite(logits).all():
                raise diverged("the network's outputs are not finite", self.choices["lr"])
            self.run.card = replace(self.run.card, temperature=fit_temperature(logits, labels))
            self._calibrated_logits = logits / self.run.card.temperature
            test = scores(*self._logits(data.test)) if len(data.test) else {}
            metrics |= {f"test_{name}": value for name, value in test.items()} | self._facts()
        right = (logits.argmax(1) == labels) & np.isfinite(logits).all(1)
        return Score(metrics, (100.0 * right).tolist(), [sample.group for sample in data.val.samples])

    def opened(self, folder: Path) -> Run:
        self.run.path = folder
        return self.run

    def write_report(
        self, folder: Path, recipe: Recipe, metrics: dict[str, Any], history: list[dict[str, Any]]
    ) -> None:
        batch = self._batches.augmented(0, recipe.size, slice(_BATCH_SHOWN))
        write_run_report(
            folder,
            self.run,
            recipe=recipe,
            metrics=metrics,
            history=history,
            data=self.data,
            logits=self._calibrated_logits,
            batch=batch,
            root=self.index.root,
        )

    def save(self, folder: Path) -> None:
        write_split(folder, self.index, self.data, self._seen)
        save_model(folder, self.model, self.run.blueprint, self.run.card)

    @cached_property
    def _seen(self) -> Seen:
        return Seen(data_identity(self.index), chain(self.known, self.data.train.digests), self.data.val.digests)

    @cached_property
    def _teacher_top1(self) -> float | None:
        return self.teacher.top1(self.data.val) if self.teacher else None

    def _facts(self) -> dict[str, Any]:
        return ({"teacher_top1": self._teacher_top1} if self.teacher else {}) | {
            "classes": self.data.classes,
            "train_images": self.image_count,
            "trained_on": self._seen.count_trained(self.data.val.digests),
            "unreadable": len(self.data.unreadable),
            "leaked": len(self.data.leaked),
            "temperature": self.run.card.temperature,
        }

    def _logits(self, split: Split) -> tuple[np.ndarray, np.ndarray]:
        team = self.hardware.team
        is_mine = np.zeros(len(split), dtype=bool)
        is_mine[team.share(len(split))] = True
        mine = self.run.logits(split.where(is_mine).views(), int(is_mine.sum()), "Scoring")
        return np.concatenate(team.gather(mine)), split.labels(self.data.classes)


def _splits(data: Dataset) -> list[tuple[str, Split]]:
    return [("train", data.train), ("val", data.val), ("test", data.test)]


def _preprocess(recipe: Recipe, planned: Plan) -> Preprocess:
    levels = planned.start.card.preprocess.levels if planned.start and planned.start.card else None
    return Preprocess(recipe.size, recipe.resize, recipe.crop_fraction or 1.0, levels)


def _already_trained_on(planned: Plan, teacher: Teacher | None) -> Fingerprints:
    """What a starting run or a teacher was trained on shapes this model too."""
    ancestors = [teacher.run.path] if teacher else []
    if planned.start and planned.start.card:
        ancestors.append(planned.start.path if planned.start.path.is_dir() else planned.start.path.parent)
    return Fingerprints(chain(*(read_seen(path).trained for path in ancestors if (path / files.SPLIT).exists())))
