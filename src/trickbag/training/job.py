"""One run, from its choices to its folder; begun anew or carried on from its checkpoint."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from ..console import note
from ..data.index import Index
from ..deadline import Deadline
from ..errors import InputError, TrainingDiverged
from ..formats import VERSION
from ..hardware import Hardware, explaining_lack_of_memory, find_hardware
from ..interrupts import interrupt, postponing_interrupts
from ..planner import most_useful_epochs
from ..recipe import Choices, Recipe, write_recipe
from ..recipe.options import MAY_CHANGE
from ..runs import folder as files
from ..runs.claim import remove_checkpoint
from ..runs.request import parsed, refuse_changed_recipe_file
from ..team import ALONE, Team
from .checkpoint import Checkpoints, State, read_checkpoint
from .classification import Classification
from .dense import DenseWork
from .history import History
from .inventory import checksum, refuse_changed_data, write_inventory
from .loop import Trainer
from .pace import TimedPace, fixed_pace
from .work import Work

_SCORING_MARGIN = 1.1
_REPORT_SECONDS, _REPORT_IMAGES, _REPORT_SECONDS_A_ROW = 0.3, 24, 3e-5
_FEWEST_STEPS = 5


def make_work(choices: Choices, index: Index, hardware: Hardware, deadline: Deadline | None) -> Work:
    return (Classification if index.task == "classify" else DenseWork)(choices, index, hardware, deadline)


def train_run(choices: Choices, index: Index, folder: Path, started: float, team: Team = ALONE) -> Any:
    """Returns the finished run, opened."""
    job = Job(choices, index, folder, started, team)
    with job.trained() as history:
        work = job.work
        metrics = work.score(final=True).metrics | {"steps": history.watch.steps, "resumed_from_step": job.first_step}
        metrics = team.from_leader(lambda: _save(job, history, metrics))
    run = work.opened(folder)
    run.metrics = metrics  # Another machine's rank may not see the folder.
    return run


def _save(job: "Job", history: History, metrics: dict[str, Any]) -> dict[str, Any]:
    folder, work, recipe = job.folder, job.work, job.recipe_as_run()
    rows = history.table(f"val_{work.metric}", metrics[work.metric])
    try:
        _write_recipe(recipe, folder)
        work.save(folder)
        history.write(rows, folder / files.HISTORY)
        so_far = {"seconds": job.seconds, "loss_curve": history.curve(job.trainer.epoch)}
        work.write_report(folder, recipe, metrics | so_far, rows)
        metrics = metrics | {"seconds": job.seconds}
        files.write_json(folder / files.METRICS, {"format_version": VERSION, **metrics})  # Last: it marks the end.
    except OSError as error:
        raise InputError(
            f"Could not save the run in {folder} ({error.strerror}). Put that right, then `trickbag resume {folder}`."
        ) from error
    remove_checkpoint(folder)
    return metrics


class Job:
    def __init__(self, choices: Choices, index: Index, folder: Path, started: float, team: Team = ALONE) -> None:
        self.index, self.folder, self.team = index, folder, team
        self.saved = team.from_leader(self._read_checkpoint)
        self.first_step = self.saved.facts["step"] if self.saved else 0
        self.started = started - (self.saved.facts["seconds"] if self.saved else 0)
        self.hardware = find_hardware(choices.values.get("device", "auto"), team)
        self.choices, self.budget = choices, choices["time"]
        if self.saved:  # What was chosen stays chosen, whatever the machine's speed is now.
            held = parsed(self.saved.facts["recipe"])
            self.budget = held.pop("time", None)
            changes = {name: choices.options[name] for name in MAY_CHANGE if name in choices.options}
            self.choices = Choices(changes | {"device": str(self.hardware.device)}, held=held)
        self.timed: TimedPace | None = None
        self.before_training: Callable[[Work], None] = lambda _: None

    @property
    def seconds(self) -> float:
        """Of all the commands that made the run, up to their last checkpoints."""
        return round(time.monotonic() - self.started, 2)

    @contextmanager
    def trained(self) -> Iterator[History]:
        """Train. Within the block `work` has the final model; if the block fails, the training is not lost."""
        with self.hardware.tuned(), explaining_lack_of_memory():
            self.trainer = trainer = self._set_up()
            checkpoints = Checkpoints(self.folder, trainer.recipe.checkpoint_every, self._state)
            try:
                self._train(checkpoints)
            except (InputError, torch.OutOfMemoryError):  # Such as a streamed file that is gone. The weights are whole.
                if self.team.is_leader and trainer.step:
                    checkpoints.save()
                raise
            history = trainer.whole_history()
            try:
                with trainer.final_weights(keep=True):
                    yield history
            except TrainingDiverged:
                raise
            except BaseException:
                if self.team.is_leader and not (self.folder / files.METRICS).exists():
                    checkpoints.save()
                raise
            self.work.model.requires_grad_(True)

    def recipe_as_run(self) -> Recipe:
        recipe = self.timed.as_run(self.work.image_count) if self.timed else self.trainer.recipe
        return replace(recipe, accumulate=self.trainer.recipe.accumulate)

    def _set_up(self) -> Trainer:
        deadline = Deadline(self.started, self.budget) if self.budget else None
        # A budget that has let a run begin never refuses to let it go on.
        self.work = work = make_work(self.choices, self.index, self.hardware, None if self.saved else deadline)
        recipe = replace(self.choices.recipe(), time=self.budget)
        self.before_training(work)
        self._check_data()
        if self.saved:
            note(f"Resuming {self.folder} after step {self.first_step:,}.")
            work.model.load_state_dict(self.saved.under("model/"))  # Frozen stages may be run before the loop.
        else:
            self.team.from_leader(lambda: _write_recipe(recipe, self.folder))
            work.announce()
        if deadline:
            deadline = self._reserve_for_scoring(deadline, recipe)
            most_epochs = most_useful_epochs(recipe.pretrained, recipe.task)
            most_steps = round(most_epochs * work.image_count / recipe.batch_size)
            taken = self.saved.facts["pace"] if self.saved else None
            self.timed = TimedPace(recipe, deadline.end, most_steps, taken, self.team)
        task = work.task(replace(recipe, fit_head=False), None) if self.saved else work.task(recipe, deadline)
        saved, self.saved = self.saved, None  # Its tensors need not outlive their copies.
        return Trainer(task, recipe, self.hardware, saved)

    def _train(self, checkpoints: Checkpoints) -> None:
        trainer, work = self.trainer, self.work
        pace = self.timed or islice(fixed_pace(trainer.recipe, work.image_count), trainer.step, None)
        steps = trainer.steps(pace, validate=lambda: work.score(final=False).metrics[work.metric])
        with postponing_interrupts() as received, closing(steps):  # type: ignore[type-var]
            for _ in steps:
                if stop := self.team.highest(received()):
                    self.team.from_leader(checkpoints.save)
                    interrupt(stop)
                if self.team.is_leader:
                    checkpoints.save_if_due()
        if self.timed and self.timed.ended_early:
            note(f"Ending early, after {trainer.epoch:.0f} epochs: more would not help.")
        if self.timed and self.timed.was_cut_short:
            note("The time ran out before the schedule ended, so the model is undertrained. Allow more time.")

    def _state(self) -> State | None:
        pace = self.timed and self.timed.counts_up_to(self.trainer.step)
        return self.trainer.state(recipe=vars(self.trainer.recipe), pace=pace, seconds=self.seconds, data=self.data)

    def _read_checkpoint(self) -> State | None:
        if saved := read_checkpoint(self.folder):
            refuse_changed_recipe_file(self.folder, parsed(saved.facts["recipe"]))
        return saved

    def _check_data(self) -> None:
        inventory = self.work.inventory
        self.data = checksum(inventory)
        if len(set(self.team.gather(self.data))) > 1:
            raise InputError(f"The ranks do not all see the same images in {self.index.root}. Give each the same copy.")
        if not self.saved:
            self.team.from_leader(lambda: write_inventory(self.folder, inventory))
        elif self.saved.facts["data"] != self.data:
            self.team.from_leader(lambda: refuse_changed_data(self.folder, inventory))

    def _reserve_for_scoring(self, deadline: Deadline, recipe: Recipe) -> Deadline:
        """Time a little scoring, and refuse a budget that leaves no room to train beside the whole of it."""
        an_image = self.work.seconds_to_score_an_image()
        scoring = _SCORING_MARGIN * an_image * (self.work.validation_count + self.work.test_count) / self.team.size
        scoring += _REPORT_SECONDS + _REPORT_IMAGES * an_image + _REPORT_SECONDS_A_ROW * self.work.validation_count
        if not self.saved:
            steps = _FEWEST_STEPS * 3 * an_image * recipe.batch_size / self.team.size
            self.team.from_leader(lambda: deadline.require(scoring + steps, "a few steps and scoring"))
        return replace(deadline, reserved=scoring)


def _write_recipe(recipe: Recipe, folder: Path) -> None:
    with files.replacing(folder / files.RECIPE) as partial:
        write_recipe(recipe, partial)
