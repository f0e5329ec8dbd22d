"""One run from top to bottom, and its last stages: scoring and saving."""

import copy
import csv
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..console import note
from ..data.dataset import as_views
from ..deadline import Deadline
from ..distributed import SINGLE_PROCESS, World
from ..errors import InputError, explaining_lack_of_memory
from ..hardware import find_hardware
from ..inference.run import Run
from ..randomness import stream
from ..recipe import Request
from ..report.run import Report
from ..runs.claim import remove_checkpoint
from ..runs.config import save_model
from ..runs.folder import HISTORY, METRICS, RECIPE, replacing, save_recipe, write_versioned
from ..runs.split_file import write_split
from .checkpoint import Checkpointer, read_checkpoint
from .fit import fit, images_to_compare
from .guards import diverged
from .history import History
from .inventory import read_stored_split, take_inventory
from .loop import Trainer
from .setup import DatasetCache, announce, restore, set_up
from .task import Score, Task

_POINTS_OF_NOISE = 0.5


def train_run(
    request: Request, datasets: DatasetCache, folder: Path, started: float, world: World = SINGLE_PROCESS
) -> Run:
    """A new run in `folder`, or the rest of the one that was interrupted there."""
    hardware = find_hardware(request.given.get("device", "auto"), world)
    saved = world.on_main(lambda: read_checkpoint(folder))
    with hardware.tuned(), explaining_lack_of_memory():
        if saved:
            task = restore(saved, request, datasets, hardware, read_stored_split(folder, datasets.index, world))
        else:
            deadline = Deadline(started, request.time) if request.time else None
            task = set_up(request, datasets, hardware, deadline, tries=True)
        data_checksum = take_inventory(task.setup.inventory, folder, world, saved.facts["data"] if saved else None)
        if saved:
            note(f"Resuming {folder} after step {saved.facts['step']:,}.")
        else:
            world.on_main(lambda: save_recipe(folder / RECIPE, task.recipe, is_final=False))
            announce(task, request)
        with fit(task, Checkpointer(folder, started, saved, data_checksum)) as trainer:
            return save_run(task, trainer, folder)


def final_score(task: Task, with_test: bool) -> Score:
    """On the validation images, and with the test images' scores under names that begin with test_."""
    score = task.score(task.data.val)
    if not score.is_finite:
        raise diverged("the network's values are not finite", task.recipe.lr)
    test = task.score(task.data.test).metrics if with_test and len(task.data.test) else {}
    return replace(score, metrics=score.metrics | {f"test_{name}": value for name, value in test.items()})


def save_run(task: Task, trainer: Trainer, folder: Path) -> Run:
    """Score the trained model, and turn it into a finished run folder."""
    history = trainer.whole_history()
    revert_if_worse(task, trainer.epoch)
    data, score = task.data, final_score(task, with_test=True)
    metrics = score.metrics | task.calibrate(score)
    metrics |= {"classes": data.classes, "train_images": task.image_count}
    metrics |= {"trained_on": task.setup.seen.trained.count(data.val.digests)}
    metrics |= {"unreadable": len(data.unreadable), "leaked": len(data.leaked)}
    metrics |= {"steps": trainer.step, "resumed_from_step": trainer.first_step}
    task.run.path = folder
    # Another machine's rank may not see the folder.
    task.run.metrics = task.hardware.world.on_main(lambda: _write_files(task, trainer, history, metrics, score.results))
    return task.run


def revert_if_worse(task: Task, epochs: float) -> None:
    """Put the starting weights back if a short run has made them worse. Training images decide."""
    setup = task.setup
    if epochs >= setup.epochs_to_recover:
        return
    chosen = stream(0, "comparison").permutation(task.image_count) < images_to_compare(task)
    images = as_views(task.data.train.where(chosen), task.data.preprocess, task.cache_zoom(task.recipe))
    after, trained = task.score(images).metrics, copy.deepcopy(task.model.state_dict())
    initial = task.initial_model(task.run.spec, task.recipe, setup.start, task.data.classes)
    task.model.load_state_dict(initial.state_dict())
    before, metric = task.score(images).metrics, task.outputs.metric
    if task.outputs.metric_drop(before, after) > _POINTS_OF_NOISE:
        change = f"from {before[metric]:.1f} to {after[metric]:.1f}"
        note(f"Keeping the starting weights: {metric} on training images went {change}.")
    else:
        task.model.load_state_dict(trained)


def _write_files(
    task: Task, trainer: Trainer, history: History, metrics: dict[str, Any], results: Any
) -> dict[str, Any]:
    recipe, folder, metric = trainer.recipe_as_run(), task.run.path, task.outputs.metric
    rows = history.table(f"val_{metric}", metrics[metric])
    try:
        save_recipe(folder / RECIPE, recipe)
        write_split(folder, task.setup.index, task.data, task.setup.seen)
        save_model(folder, task.model, task.run.spec, task.run.metadata)
        _write_history(folder / HISTORY, rows)
        so_far = metrics | {"seconds": trainer.checkpointer.seconds()}
        task.write_report(Report(folder, recipe, so_far, rows, history.curve(), type(task.outputs)), results)
        metrics = metrics | {"seconds": trainer.checkpointer.seconds()}
        write_versioned(folder / METRICS, metrics)  # Last: it marks the end.
    except OSError as error:
        raise InputError(
            f"Could not save the run in {folder} ({error.strerror}). Put that right, then `trickbag resume {folder}`."
        ) from error
    remove_checkpoint(folder)
    return metrics


def _write_history(path: Path, rows: list[dict[str, Any]]) -> None:
    with replacing(path) as partial, partial.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
