"""A study's runs. Each leaves a small result and no model; ranks take them from one queue, the study's folder."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..console import quiet
from ..data.index import Index
from ..errors import InputError, TrainingDiverged
from ..formats import VERSION
from ..recipe import Choices
from ..recipe.options import STUDY_MAY_CHANGE
from ..runs.claim import Taken, holding
from ..runs.folder import METRICS, read_json, reading, write_json
from ..tasks.memo import FeatureMemo
from ..training.job import Job, train_run
from ..training.work import Work
from .arms import Arm, Workshop, digest_of_sources
from .comparison import Values
from .ladders import TEMPERATURE


@dataclass(frozen=True)
class Result:
    """A run that diverged leaves no model, so it has no metrics and scores 0."""

    seconds: float
    seconds_alone: float  # Had it shared no features with the runs before it.
    step_seconds: float = 0.0
    metrics: dict[str, Any] | None = None
    samples: list[float] | None = None
    groups: list[str | None] | None = None
    accumulate: int | None = None  # If too little memory made it more than the arm's.

    def score(self, metric: str) -> float:
        return self.metrics[metric] if self.metrics else 0.0


class Runner:
    def __init__(self, folder: Path, index: Index, workshop: Workshop, options: Values) -> None:
        self.folder, self.index, self.workshop = folder, index, workshop
        self.memo = FeatureMemo()
        self.on_this_machine = {name: options[name] for name in STUDY_MAY_CHANGE if name in options}

    def result(self, arm: Arm, seed: int) -> Result | None:
        path = self._result_path(arm, seed)
        if not path.exists():
            return None
        advice = "Delete it to repeat that run."
        with reading(path, advice):
            return Result(**read_json(path, advice))

    def recipe(self, arm: Arm) -> Values:
        taught = {"teacher": str(self._teacher_folder(arm.teacher)), "temperature": TEMPERATURE} if arm.teacher else {}
        return arm.values | taught

    def run(self, arm: Arm, seed: int, *, final: bool = False, as_teacher: bool = False) -> Result | None:
        """None if it is done already, or another rank has it."""
        path = self._result_path(arm, seed, as_teacher)
        folder = self._teacher_folder(arm.key) if as_teacher else self.folder / "running" / path.stem
        with self._taking(path, folder) as is_ours:
            if not is_ours:
                return None
            started = time.monotonic()
            try:
                with quiet():
                    result = self._train(arm, seed, folder, final, as_teacher)
            except TrainingDiverged:
                result = Result(seconds := time.monotonic() - started, seconds)
            write_json(path, {"format_version": VERSION, **asdict(result)}, indent=None)
        if not as_teacher:
            shutil.rmtree(folder, ignore_errors=True)
        return result

    def tidy(self) -> None:
        shutil.rmtree(self.folder / "running", ignore_errors=True)

    def _train(self, arm: Arm, seed: int, folder: Path, final: bool, as_teacher: bool) -> Result:
        if arm.teacher and not (self._teacher_folder(arm.teacher) / METRICS).exists():
            raise TrainingDiverged("Its teacher diverged.")
        if digest_of_sources(arm.values) != arm.sources:
            raise InputError(
                f"The starting weights or the teacher have changed since {self.folder} was started. "
                "Put them back, or start a new study."
            )
        machine = {name: value for name, value in self.on_this_machine.items() if name not in arm.changes}
        choices = Choices({"seed": seed} | machine, held=self.recipe(arm))
        if as_teacher:
            metrics = train_run(choices, self.index, folder, time.monotonic()).metrics
            return Result(metrics["seconds"], metrics["seconds"], metrics=metrics)
        job = Job(choices, self.index, folder, time.monotonic())
        job.before_training, saved_before = self._admit, self.memo.seconds_saved
        with job.trained() as history:
            score = job.work.score(final)
        groups = score.groups if any(score.groups or ()) else None
        parts = used if (used := job.trainer.recipe.accumulate) != arm.values["accumulate"] else None
        alone = (seconds := job.seconds) + (self.memo.seconds_saved - saved_before)
        return Result(seconds, alone, history.rows[-1]["seconds"], score.metrics, score.samples(), groups, parts)

    def _admit(self, work: Work) -> None:
        changed = f"The data has changed since {self.folder} was started. Put it back as it was, or start a new study."
        self.workshop.require_same_data(work, changed)
        work.memo = self.memo

    @contextmanager
    def _taking(self, result: Path, folder: Path) -> Iterator[bool]:
        with ExitStack() as held:
            try:
                if not result.exists():
                    for needed in (result.parent, folder):
                        needed.mkdir(parents=True, exist_ok=True)
                    held.enter_context(holding(folder))
                is_ours = not result.exists()
            except (Taken, FileNotFoundError):  # Another rank has it, or has just finished it.
                is_ours = False
            yield is_ours

    def _result_path(self, arm: Arm, seed: int, as_teacher: bool = False) -> Path:
        return self.folder / "results" / f"{arm.key}-{'teacher' if as_teacher else seed}.json"

    def _teacher_folder(self, key: str) -> Path:
        return (self.folder / f"teacher-{key}").absolute()
