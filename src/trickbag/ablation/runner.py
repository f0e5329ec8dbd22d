"""A study's runs. Each leaves a small result and no model; ranks take them from one queue, the study's folder."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..console import quiet
from ..errors import InputError, TrainingDiverged, explaining_lack_of_memory
from ..hardware import find_hardware
from ..recipe import Request
from ..recipe.options import STUDY_MAY_CHANGE
from ..runs.claim import Taken, holding
from ..runs.folder import METRICS, read_json, reading, write_versioned
from ..training.checkpoint import Checkpointer, read_checkpoint
from ..training.fit import fit
from ..training.run import final_score, save_run
from ..training.setup import DatasetCache, restore, set_up
from .arms import Arm, digest_of_sources
from .ladders import TEMPERATURE, Values

_RESULTS = "results/*.json"
# A confirmation is scored on the test split too, and a teacher is saved.
Purpose = Literal["comparison", "confirmation", "teacher"]


@dataclass(frozen=True)
class Result:
    """A run that diverged leaves no model, so it has no metrics and scores 0."""

    seconds: float
    seconds_alone: float  # From when it had its data, had it shared no features with the runs before it.
    step_seconds: float = 0.0
    metrics: dict[str, Any] | None = None
    samples: list[float] | None = None
    groups: list[str | None] | None = None
    accumulate: int | None = None  # If too little memory made it more than the arm's.

    def score(self, metric: str) -> float:
        return self.metrics[metric] if self.metrics else 0.0


class Runner:
    def __init__(self, folder: Path, datasets: DatasetCache, data_checksum: int, options: Values) -> None:
        self.folder, self.datasets, self.data_checksum = folder, datasets, data_checksum
        self.on_this_machine = {name: options[name] for name in STUDY_MAY_CHANGE if name in options}

    def is_done(self, arm: Arm, seed: int) -> bool:
        return self._result_path(arm.key, seed).exists()

    def results(self, arm: Arm, seeds: list[int]) -> list[Result]:
        return [_read(self._result_path(arm.key, seed)) for seed in seeds]

    def all_results(self) -> Iterator[Result]:
        return map(_read, self.folder.glob(_RESULTS))

    def count(self) -> int:
        return len(list(self.folder.glob(_RESULTS)))

    def recipe(self, arm: Arm) -> Values:
        taught = {"teacher": str(self._teacher_folder(arm.teacher)), "temperature": TEMPERATURE} if arm.teacher else {}
        return arm.values | taught

    def run(self, arm: Arm, seed: int, purpose: Purpose) -> Result | None:
        """None if it is done already, or another rank has it."""
        is_kept = purpose == "teacher"
        path = self._result_path(arm.key, "teacher" if is_kept else seed)
        folder = self._teacher_folder(arm.key) if is_kept else self.folder / "running" / path.stem
        with _taking(path, folder) as is_ours:
            if not is_ours:
                return None
            started = time.monotonic()
            try:
                with quiet():
                    result = self._train(arm, seed, folder, purpose)
            except TrainingDiverged:
                seconds = time.monotonic() - started
                result = Result(seconds, seconds)
            write_versioned(path, vars(result), indent=None)
        if not is_kept:
            shutil.rmtree(folder, ignore_errors=True)
        return result

    def tidy(self) -> None:
        shutil.rmtree(self.folder / "running", ignore_errors=True)

    def _train(self, arm: Arm, seed: int, folder: Path, purpose: Purpose) -> Result:
        if arm.teacher and not (self._teacher_folder(arm.teacher) / METRICS).exists():
            raise TrainingDiverged("Its teacher diverged.")
        if digest_of_sources(arm.values) != arm.sources:
            raise InputError(
                f"The starting weights or the teacher have changed since {self.folder} was started. "
                "Put them back, or start a new study."
            )
        machine = {name: value for name, value in self.on_this_machine.items() if name not in arm.changes}
        request = Request(from_file=self.recipe(arm), options={"seed": seed} | machine)
        hardware, saved, datasets = find_hardware(request.given["device"]), read_checkpoint(folder), self.datasets
        checkpointer = Checkpointer(folder, taken_up := time.monotonic(), saved)
        with hardware.tuned(), explaining_lack_of_memory():
            task = restore(saved, request, datasets, hardware) if saved else set_up(request, datasets, hardware)
            if datasets.checksum(task.setup) != self.data_checksum:
                raise InputError(
                    f"The data has changed since {self.folder} was started. "
                    "Put it back as it was, or start a new study."
                )
            not_its_own = time.monotonic() - taken_up + datasets.features.seconds_saved
            with fit(task, checkpointer) as trainer:
                history = trainer.whole_history()
                if purpose == "teacher":
                    metrics, samples, groups = save_run(task, trainer, folder).metrics, None, None
                else:
                    score = final_score(task, with_test=purpose == "confirmation")
                    metrics, samples = score.metrics, score.pseudo_values()
                    groups = score.groups if any(score.groups or ()) else None
        alone = time.monotonic() - checkpointer.started - not_its_own + datasets.features.seconds_saved
        parts, step_seconds = trainer.recipe.accumulate, history.rows[-1]["seconds"]
        accumulate = parts if parts != arm.values["accumulate"] else None
        return Result(checkpointer.seconds(), alone, step_seconds, metrics, samples, groups, accumulate)

    def _result_path(self, key: str, seed: int | str) -> Path:
        return self.folder / "results" / f"{key}-{seed}.json"

    def _teacher_folder(self, key: str) -> Path:
        return (self.folder / f"teacher-{key}").absolute()


@contextmanager
def _taking(result: Path, folder: Path) -> Iterator[bool]:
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


def _read(path: Path) -> Result:
    advice = "Delete it to repeat that run."
    with reading(path, advice):
        return Result(**read_json(path, advice))
