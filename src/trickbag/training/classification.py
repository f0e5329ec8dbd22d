"""A classification run: its plan, its scores and its report."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..console import note
from ..data.batches import Batches, zoom_for
from ..data.dataset import Split
from ..deadline import Deadline
from ..hardware import Hardware
from ..planning.plan import plan
from ..recipe import Choices, Recipe
from ..report.classification import BATCH_SHOWN, write_run_report
from ..runs.metrics import fit_temperature, scores
from ..tasks.classify import Classify
from ..tasks.teacher import Teacher
from .source import DataSource
from .work import Score, Work


class Classification(Work):
    metric = "top1"
    _batches: Batches

    def __init__(self, choices: Choices, source: DataSource, hardware: Hardware, deadline: Deadline | None) -> None:
        planned = plan(choices, source.index, hardware, deadline)
        draft = choices.recipe()
        teacher = Path(draft.teacher) if draft.teacher else None
        self.teacher = Teacher(teacher, source.index.classes, draft.device) if teacher else None
        super().__init__(choices, source, hardware, deadline, planned, zoom_for(draft), teacher)

    def announce(self) -> None:
        super().announce()
        if self.teacher:
            note(f"The teacher scores {self._teacher_top1:.2f}% on the {len(self.data.val):,} validation images.")

    def task(self, recipe: Recipe, deadline: Deadline | None, at_most: int | None = None) -> Classify:
        self._batches = Batches(self._training_images(at_most), self.data.classes, recipe, self.hardware.device)
        return Classify(
            self.model, self.run.spec, self._batches, recipe, self.hardware, self.teacher, deadline, self.features
        )

    def score_on(self, split: Split) -> Score:
        logits, labels = self._logits(split), split.labels(self.data.classes)
        samples = 100.0 * (logits.argmax(1) == labels)
        groups = [sample.group for sample in split.samples]
        return Score(scores(logits, labels), logits, bool(np.isfinite(logits).all()), samples.tolist, groups)

    def conclude(self, score: Score) -> dict[str, Any]:
        temperature = fit_temperature(score.findings, self.data.val.labels(self.data.classes))
        self.run.metadata = replace(self.run.metadata, temperature=temperature)
        taught = {"teacher_top1": self._teacher_top1} if self.teacher else {}
        return taught | super().conclude(score) | {"temperature": temperature}

    def write_report(
        self, folder: Path, recipe: Recipe, metrics: dict[str, Any], history: list[dict[str, Any]], findings: Any
    ) -> None:
        write_run_report(
            folder,
            self.run,
            recipe=recipe,
            metrics=metrics,
            history=history,
            data=self.data,
            logits=findings,
            batch=self._batches.augmented(0, recipe.size, slice(BATCH_SHOWN)),
            index=self.index,
        )

    @cached_property
    def _teacher_top1(self) -> float | None:
        return self.teacher.top1(self.data.val) if self.teacher else None

    def _logits(self, split: Split) -> np.ndarray:
        mine = self._this_ranks(split)
        parts = self.hardware.world.all_gather(self.run.logits(mine.views(), len(mine), "Scoring"))
        return np.concatenate(parts) if len(parts) > 1 else parts[0]
