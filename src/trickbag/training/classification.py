"""A classification run: its plan, its data, its scores and its files."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..console import note
from ..data.batches import Batches, zoom_for
from ..data.dataset import Split
from ..data.index import Index
from ..deadline import Deadline
from ..hardware import Hardware
from ..planner import plan, settle_flips
from ..recipe import Choices, Recipe
from ..report import write_run_report
from ..runs import folder as files
from ..runs.metrics import fit_temperature, scores
from ..tasks.classify import Classify
from ..tasks.teacher import Teacher
from .guards import diverged
from .prepared import Prepared
from .work import TEACHER, Score

_BATCH_SHOWN = 32


class Classification(Prepared):
    metric = "top1"

    def __init__(self, choices: Choices, index: Index, hardware: Hardware, deadline: Deadline | None) -> None:
        planned = plan(choices, index, hardware, deadline)
        draft = choices.recipe()
        self.teacher = Teacher(Path(draft.teacher), index.classes, draft.device) if draft.teacher else None
        teachers = [self.teacher.run.path] if self.teacher else []
        super().__init__(choices, index, hardware, deadline, planned, zoom_for(draft), teachers)
        settle_flips(choices, self.data.train, self.data.classes)

    def announce(self) -> None:
        super().announce()
        if self.teacher:
            note(f"The teacher scores {self._teacher_top1:.2f}% on the {len(self.data.val):,} validation images.")

    def inventory(self) -> Iterator[tuple[str, bytes]]:
        if self.teacher:
            with (self.teacher.run.path / files.WEIGHTS).open("rb") as weights:
                yield TEACHER, hashlib.file_digest(weights, "sha256").digest()
        for name, split in self._splits():
            places = {label: ascii((name, label)).encode() for label in self.data.classes}
            for sample, digest in zip(split.samples, split.digests, strict=True):
                yield self.index.relative(sample), digest + places[sample.label]

    def task(self, recipe: Recipe, deadline: Deadline | None, at_most: int | None = None) -> Classify:
        self._batches = Batches(self._training_images(at_most), self.data.classes, recipe, self.hardware.device)
        return Classify(
            self.model, self.run.blueprint, self._batches, recipe, self.hardware, self.teacher, deadline, self.memo
        )

    def score(self, final: bool) -> Score:
        data = self.data
        logits, labels = self._logits(data.val)
        metrics, right = scores(logits, labels), (logits.argmax(1) == labels) & np.isfinite(logits).all(1)
        if final:
            if not np.isfinite(logits).all():
                raise diverged("the network's outputs are not finite", self.choices["lr"])
            self.run.card = replace(self.run.card, temperature=fit_temperature(logits, labels))
            self._calibrated_logits = np.divide(logits, self.run.card.temperature, out=logits)
            test = scores(*self._logits(data.test)) if len(data.test) else {}
            metrics |= {f"test_{name}": value for name, value in test.items()} | self._facts()
        return Score(metrics, (100.0 * right).tolist, [sample.group for sample in data.val.samples])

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
            index=self.index,
        )

    @cached_property
    def _teacher_top1(self) -> float | None:
        return self.teacher.top1(self.data.val) if self.teacher else None

    def _facts(self) -> dict[str, Any]:
        taught = {"teacher_top1": self._teacher_top1} if self.teacher else {}
        return taught | super()._facts() | {"temperature": self.run.card.temperature}

    def _logits(self, split: Split) -> tuple[np.ndarray, np.ndarray]:
        mine = self._this_ranks(split)
        logits = self.run.logits(mine.views(), len(mine), "Scoring")
        parts = self.hardware.team.gather(logits)
        return np.concatenate(parts) if len(parts) > 1 else logits, split.labels(self.data.classes)
