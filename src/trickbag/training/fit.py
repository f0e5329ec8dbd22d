"""`fit`: the loop, with its checkpoints, interrupts and time budget."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice

from ..console import note
from ..deadline import Deadline
from ..errors import InputError, TrainingDiverged, is_out_of_memory
from ..interrupts import interrupt, postponing_interrupts
from ..runs.folder import METRICS
from .checkpoint import Checkpoint, Checkpointer
from .loop import Trainer
from .pace import TimedPace, fixed_pace
from .task import Task

MIN_STEPS = 5
_SCORING_MARGIN = 1.1
_REPORT_IMAGES = 24  # About as many pass through the network for the report's pictures.
_NAMES_TIMED, _WRITES_PER_VAL_IMAGE = 500, 6  # A row of predictions.csv has six cells.
_MIN_COMPARED, _MAX_COMPARED = 100, 1000


@contextmanager
def fit(task: Task, checkpointer: Checkpointer) -> Iterator[Trainer]:
    """Train `task.model`, from the start or from the checkpointer's saved state.

    Within the block the model has its final weights. If the block fails, a checkpoint keeps the training.
    """
    saved, world, budget = checkpointer.saved, task.hardware.world, task.recipe.time
    if saved:
        task.model.load_state_dict(saved.under("model/"))  # `prepare` may run the frozen stages.
    deadline = reserve_for_the_end(Deadline(checkpointer.started, budget), task) if budget else None
    task.prepare(None if saved else deadline, is_resumed=bool(saved))  # A run that has begun is never refused.
    trainer = Trainer(task, task.recipe, checkpointer, _timed_pace(task, deadline, saved) if deadline else None)
    checkpointer.saved = saved = None  # Its tensors need not outlive their copies.
    try:
        _take_steps(trainer)
    except Exception as error:
        # Input and out-of-memory errors leave the weights valid, so they are saved.
        if (isinstance(error, InputError) or is_out_of_memory(error)) and world.is_main and trainer.step:
            trainer.save()
        raise
    trainer.whole_history().monitor.check()
    try:
        with trainer.final_weights(keep=True):
            yield trainer
    except BaseException as error:
        if world.is_main and not isinstance(error, TrainingDiverged) and not (checkpointer.folder / METRICS).exists():
            trainer.save()
        raise
    task.model.requires_grad_(True)


def _take_steps(trainer: Trainer) -> None:
    world, timed = trainer.world, trainer.timed
    trainer.checkpointer.last_save = time.monotonic()
    steps = trainer.steps(timed or islice(fixed_pace(trainer.recipe, trainer.task.image_count), trainer.step, None))
    with postponing_interrupts() as received, closing(steps):
        for _ in steps:
            if stop := world.all_reduce_max(received()):
                world.on_main(trainer.save)
                interrupt(stop)
            if world.is_main and trainer.checkpointer.is_due(trainer.recipe):
                trainer.save()
    if timed and timed.ended_early:
        note(f"Ending early, at the limit of {trainer.epoch:.0f} epochs for such a run.")
    if timed and timed.was_cut_short and not trainer.recipe.fit_head:
        note("The time ran out before the schedule ended, so the model is undertrained. Allow more time.")


def _timed_pace(task: Task, deadline: Deadline, saved: Checkpoint | None) -> TimedPace:
    recipe = task.recipe
    max_steps = round(min(task.max_epochs(recipe.pretrained) * task.image_count / recipe.batch_size, sys.maxsize))
    if saved:  # However long it took to start again, the schedule keeps half of what it had left.
        had_left = deadline.end - deadline.started - saved.facts["seconds"]
        deadline = replace(deadline, budget=deadline.budget + max(0, had_left / 2 - deadline.left()))
    return TimedPace(recipe, deadline, max_steps, saved.facts["pace"] if saved else None, task.hardware.world)


def reserve_for_the_end(deadline: Deadline, task: Task) -> Deadline:
    """Time a little scoring and writing, and keep back enough for all of it.

    A new run is refused if that leaves no room for a few steps.
    """
    data, world, setup = task.data, task.hardware.world, task.setup
    per_image, timed = task.seconds_to_score_an_image(), setup.index.samples[:_NAMES_TIMED]
    started = time.monotonic()
    for sample in timed:
        json.dumps([setup.index.relative(sample), sample.label])
    per_name = (time.monotonic() - started) / len(timed)
    writing = per_name * (len(setup.index.samples) + _WRITES_PER_VAL_IMAGE * len(data.val))
    scored = len(data.val) + len(data.test) + 2 * images_to_compare(task)
    reserved = per_image * (_SCORING_MARGIN * scored / world.size + _REPORT_IMAGES) + writing
    if setup.plan:
        # A backward pass takes as long as two forward ones, and leaves out the frozen stages.
        passes = 1 + 2 * setup.plan.cost.trained_share(task.recipe.freeze)
        steps = (1 if task.recipe.fit_head else MIN_STEPS) * passes * per_image * task.recipe.batch_size / world.size
        world.on_main(lambda: deadline.require(reserved + steps, "a few steps and scoring"))
    return replace(deadline, reserved=reserved)


def images_to_compare(task: Task) -> int:
    """How many training images are used to compare the initial and the final weights."""
    wanted = max(_MIN_COMPARED, min(len(task.data.val), _MAX_COMPARED))
    return min(task.image_count, wanted) if task.setup.epochs_to_recover else 0
