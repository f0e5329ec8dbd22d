"""One run, from its choices to its folder."""

import os
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ..console import note
from ..data.batches import Batches, zoom_for
from ..data.dataset import Dataset, Split, prepare
from ..data.index import Index
from ..data.preprocess import Preprocess
from ..deadline import Deadline
from ..formats import VERSION
from ..planner import Plan, fit_to_image_count, most_useful_epochs, plan
from ..recipe import Choices, Recipe, write_recipe
from ..runs import folder as files
from ..runs.card import Card, Seen, data_identity, fingerprint
from ..runs.classifier import batched
from ..runs.config import save_model
from ..runs.metrics import fit_temperature, scores
from ..runs.run import Run, read_seen
from ..tasks.classify import Classify
from ..tasks.teacher import Teacher
from ..tricks import winograd
from .announce import announce
from .guards import diverged
from .hardware import find_hardware
from .loop import fit
from .pace import TimedPace, fixed_pace

_SCORING_MARGIN = 1.1
_FEWEST_STEPS = 5


def train_run(choices: Choices, index: Index, folder: Path, started: float) -> Run:
    hardware = find_hardware(choices.values.get("device", "auto"))
    deadline = Deadline(started, choices["time"]) if choices["time"] else None
    with hardware.tuned(), ExitStack() as speedups:
        planned = plan(choices, index, hardware, deadline)
        draft = choices.recipe()
        teacher = Teacher(Path(draft.teacher), index.classes, draft.device) if draft.teacher else None
        data = prepare(index, _preprocess(draft, planned), zoom_for(draft), draft.val_fraction, deadline)
        fit_to_image_count(choices, planned, len(data.train), hardware)
        recipe = choices.recipe()
        write_recipe(recipe, folder / files.RECIPE)
        announce(choices, data, planned)
        seen = _seen(index, data, planned, teacher)
        teacher_metrics = {"teacher_top1": teacher.introduce(data.val)} if teacher else {}

        model = hardware.place(planned.model)
        if recipe.winograd:
            speedups.enter_context(winograd(model))
        run = Run(folder, model, planned.blueprint, Card(data.classes, data.preprocess))

        def logits(split: Split) -> tuple[np.ndarray, np.ndarray]:
            return run.logits(split.views(), len(split), "Scoring"), split.labels(data.classes)

        batches = Batches(data.train, data.classes, recipe, hardware.device)
        if deadline:
            deadline = _reserve_for_scoring(deadline, run, data, recipe)
        task = Classify(model, planned.blueprint, batches, recipe, hardware, teacher, deadline)
        most_steps = round(most_useful_epochs(recipe.pretrained) * len(data.train) / recipe.batch_size)
        timed = TimedPace(recipe, deadline.end, most_steps) if deadline else None
        pace = timed or fixed_pace(recipe, len(data.train))
        history = fit(task, recipe, hardware, pace, validate=lambda: scores(*logits(data.val))["top1"])
        del task, batches
        model.requires_grad_(True)
        if timed:
            write_recipe(timed.as_run(len(data.train)), folder / files.RECIPE)
            if timed.ended_early:
                note(f"Ending early, after {history.rows[-1]['epoch']:.0f} epochs: more would not help.")

        val_logits, val_labels = logits(data.val)
        if not np.isfinite(val_logits).all():
            raise diverged("the network's outputs are not finite", recipe.lr)
        run.card = replace(run.card, temperature=fit_temperature(val_logits, val_labels))
        _write_split(folder, index, data, seen)
        save_model(folder, model, planned.blueprint, run.card)
        metrics = scores(val_logits, val_labels) | teacher_metrics
        if len(data.test):
            metrics |= {f"test_{name}": value for name, value in scores(*logits(data.test)).items()}

    history.rows[-1]["val_top1"] = metrics["top1"]
    history.write(folder / files.HISTORY)
    metrics |= {
        "classes": data.classes,
        "train_images": len(data.train),
        "trained_on": seen.count_trained(data.val.digests),
        "unreadable": len(data.unreadable),
        "leaked": len(data.leaked),
        "steps": history.watch.steps,
        "temperature": run.card.temperature,
        "seconds": round(time.monotonic() - started, 2),
    }
    files.write_json(folder / files.METRICS, {"format_version": VERSION, **metrics})
    return run


def _reserve_for_scoring(deadline: Deadline, run: Run, data: Dataset, recipe: Recipe) -> Deadline:
    """Time a little scoring, and refuse a budget that leaves no room to train beside the whole of it."""
    views = next(batched(islice(data.val.views(), recipe.batch_size), recipe.size, run.pixels_a_batch))
    timings = []
    for _ in range(3):
        started = time.monotonic()
        run.forward(views)
        timings.append((time.monotonic() - started) / len(views))
    seconds_an_image = sorted(timings)[1]
    scoring = _SCORING_MARGIN * seconds_an_image * (len(data.val) + len(data.test))
    deadline.require(scoring + _FEWEST_STEPS * 3 * seconds_an_image * recipe.batch_size, "a few steps and scoring")
    return replace(deadline, reserved=scoring)


def _preprocess(recipe: Recipe, planned: Plan) -> Preprocess:
    levels = planned.start.card.preprocess.levels if planned.start and planned.start.card else None
    return Preprocess(recipe.size, recipe.resize, recipe.crop_fraction or 1.0, levels)


def _seen(index: Index, data: Dataset, planned: Plan, teacher: Teacher | None) -> Seen:
    """What a starting run or a teacher was trained on has shaped this model too."""
    trained = frozenset(map(fingerprint, data.train.digests))
    ancestors = {teacher.run.path} if teacher else set()
    if planned.start and planned.start.card:
        ancestors.add(planned.start.path if planned.start.path.is_dir() else planned.start.path.parent)
    for ancestor in sorted(ancestors):
        if (ancestor / files.SPLIT).exists():
            earlier = read_seen(ancestor)
            trained |= earlier.trained
            if overlap := earlier.count_trained(data.val.digests + data.test.digests):
                note(
                    f"{ancestor} was trained on {overlap:,} of the images to be scored, so the score will be too high."
                )
    return Seen(data_identity(index), trained, frozenset(map(fingerprint, data.val.digests)))


def _write_split(folder: Path, index: Index, data: Dataset, seen: Seen) -> None:
    root = os.path.join(index.root, "")  # noqa: PTH118 (the trailing separator is the point)
    content: dict[str, Any] = {"format_version": VERSION, "root": str(index.root)}
    for name, split in (("train", data.train), ("val", data.val), ("test", data.test)):
        content[name] = {sample.path.removeprefix(root): sample.label for sample in split.samples}
    content |= {"unreadable": data.unreadable, "leaked": data.leaked, "seen": seen.to_json()}
    files.write_json(folder / files.SPLIT, content, indent=1)
