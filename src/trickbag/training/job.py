"""One run, from its choices to its folder; begun anew or carried on from its checkpoint."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

from ..console import note
from ..data.index import Index
from ..deadline import Deadline
from ..distributed import SINGLE_PROCESS, World
from ..errors import InputError, TrainingDiverged, explaining_lack_of_memory, is_out_of_memory
from ..hardware import Hardware, find_hardware
from ..inference.run import Run
from ..interrupts import interrupt, postponing_interrupts
from ..planning.defaults import max_useful_epochs
from ..recipe import Choices, Recipe
from ..recipe.options import MAY_CHANGE
from ..runs.folder import METRICS, RECIPE, save_recipe
from ..runs.request import parsed, refuse_changed_recipe_file
from .checkpoint import Checkpoints, State, read_checkpoint
from .classification import Classification
from .dense import DenseWork
from .history import History
from .inventory import read_stored_split, take_inventory
from .loop import Trainer
from .pace import TimedPace, fixed_pace
from .reserve import reserve_for_the_end
from .saving import save_run
from .source import DataSource
from .work import Work


def make_work(choices: Choices, source: DataSource, hardware: Hardware, deadline: Deadline | None) -> Work:
    return (Classification if source.index.task == "classify" else DenseWork)(choices, source, hardware, deadline)


def train_run(choices: Choices, index: Index, folder: Path, started: float, world: World = SINGLE_PROCESS) -> Run:
    return Job(choices, DataSource(index), folder, started, world).run()


class Job:
    work: Work
    trainer: Trainer
    history: History

    def __init__(
        self, choices: Choices, source: DataSource, folder: Path, started: float, world: World = SINGLE_PROCESS
    ) -> None:
        self.choices, self.source, self.folder, self.world = choices, source, folder, world
        self.hardware = find_hardware(choices.values.get("device", "auto"), world)
        self.started, self.budget, self.first_step = started, choices["time"], 0
        self.data_checksum: int | None = None
        self.timed: TimedPace | None = None
        self.saved = world.on_main(self._read_checkpoint)
        if self.saved:  # What was chosen stays chosen, whatever the machine's speed is now.
            facts = self.saved.facts
            if facts["data"] is not None:  # A study's runs share its split.
                source.stored_split = read_stored_split(folder, source.index, world)
            held = parsed(facts["recipe"])
            self.started -= facts["seconds"]
            self.budget, self.first_step, self.data_checksum = held.pop("time", None), facts["step"], facts["data"]
            changes = {name: choices.options[name] for name in MAY_CHANGE if name in choices.options}
            self.choices = Choices(changes | {"device": str(self.hardware.device)}, held=held)

    def seconds(self) -> float:
        """Of all the commands that made the run, up to their last checkpoints."""
        return round(time.monotonic() - self.started, 2)

    def run(self) -> Run:
        """Train, score and save."""
        with self.trained():
            self.work.keep_the_better(self.trainer.epoch)
            score = self.work.score(with_test=True)
            steps = {"steps": self.trainer.step, "resumed_from_step": self.first_step}
            score = replace(score, metrics=score.metrics | self.work.conclude(score) | steps)
            metrics = self.world.on_main(
                lambda: save_run(self.folder, self.work, self._recipe_as_run(), self.history, score, self.seconds)
            )
        run = self.work.run
        run.path, run.metrics = self.folder, metrics  # Another machine's rank may not see the folder.
        return run

    @contextmanager
    def trained(self) -> Iterator[None]:
        """Train. Within the block `work` has the final model; if the block fails, the training is not lost."""
        with self.hardware.tuned(), explaining_lack_of_memory():
            self._set_up()
            trainer = self.trainer
            checkpoints = Checkpoints(self.folder, trainer.recipe.checkpoint_every, self._state)
            try:
                self._train(checkpoints)
            except Exception as error:
                # After these, such as a streamed file that is gone, the weights are whole.
                if (isinstance(error, InputError) or is_out_of_memory(error)) and self.world.is_main and trainer.step:
                    checkpoints.save()
                raise
            self.history = trainer.whole_history()
            try:
                with trainer.final_weights(keep=True):
                    yield
            except TrainingDiverged:
                raise
            except BaseException:
                if self.world.is_main and not (self.folder / METRICS).exists():
                    checkpoints.save()
                raise
            self.work.model.requires_grad_(True)

    def _set_up(self) -> None:
        saved = self.saved
        deadline = Deadline(self.started, self.budget) if self.budget else None
        # A budget that has let a run begin never refuses to let it go on.
        self.work = work = make_work(self.choices, self.source, self.hardware, None if saved else deadline)
        recipe = replace(self.choices.recipe(), time=self.budget)
        self._begin(recipe)
        if saved:
            work.model.load_state_dict(saved.under("model/"))  # Frozen stages may be run before the loop.
        deadline = deadline and reserve_for_the_end(deadline, work, may_refuse=not saved)
        task = work.task(replace(recipe, fit_head=False), None) if saved else work.task(recipe, deadline)
        self.trainer = Trainer(task, recipe, self.hardware, saved)
        if deadline:
            self.timed = self._timed_pace(deadline)
        self.saved = None  # Its tensors need not outlive their copies.

    def _begin(self, recipe: Recipe) -> None:
        """Once the data is decoded: check it, and say what the run is about to do."""
        self.data_checksum = take_inventory(self.work.inventory, self.folder, self.world, self.data_checksum)
        if self.saved:
            note(f"Resuming {self.folder} after step {self.first_step:,}.")
        else:
            self.world.on_main(lambda: save_recipe(self.folder / RECIPE, recipe, is_final=False))
            self.work.announce()

    def _timed_pace(self, deadline: Deadline) -> TimedPace:
        recipe, end, taken = self.trainer.recipe, deadline.end, None
        most_epochs = max_useful_epochs(recipe.pretrained, recipe.task)
        most_steps = round(most_epochs * self.work.image_count / recipe.batch_size)
        if self.saved:  # However long it took to start again, the schedule keeps half of what it had left.
            had_left = end - self.started - self.saved.facts["seconds"]
            end, taken = max(end, time.monotonic() + had_left / 2), self.saved.facts["pace"]
        return TimedPace(recipe, end, most_steps, taken, self.world)

    def _train(self, checkpoints: Checkpoints) -> None:
        trainer, work = self.trainer, self.work
        pace = self.timed or islice(fixed_pace(trainer.recipe, work.image_count), trainer.step, None)
        steps = trainer.steps(pace, validate=lambda: work.validate().metrics[work.metric])
        with postponing_interrupts() as received, closing(steps):  # type: ignore[type-var]
            for _ in steps:
                if stop := self.world.all_reduce_max(received()):
                    self.world.on_main(checkpoints.save)
                    interrupt(stop)
                if self.world.is_main:
                    checkpoints.save_if_due()
        if self.timed and self.timed.ended_early:
            note(f"Ending early, after {trainer.epoch:.0f} epochs: more would not help.")
        if self.timed and self.timed.was_cut_short:
            note("The time ran out before the schedule ended, so the model is undertrained. Allow more time.")

    def _recipe_as_run(self) -> Recipe:
        recipe = self.timed.as_run(self.work.image_count) if self.timed else self.trainer.recipe
        return replace(recipe, accumulate=self.trainer.recipe.accumulate)

    def _state(self) -> State | None:
        trainer = self.trainer
        pace = self.timed and self.timed.counts_up_to(trainer.step)
        return trainer.state(recipe=vars(trainer.recipe), pace=pace, seconds=self.seconds(), data=self.data_checksum)

    def _read_checkpoint(self) -> State | None:
        if saved := read_checkpoint(self.folder):
            refuse_changed_recipe_file(self.folder, parsed(saved.facts["recipe"]))
        return saved
