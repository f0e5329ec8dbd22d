"""One run, from its choices to its folder."""

import time
from contextlib import nullcontext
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
from ..hardware import Hardware, find_hardware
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
from .history import History
from .loop import fit
from .pace import TimedPace, fixed_pace

_SCORING_MARGIN = 1.1
_FEWEST_STEPS = 5


def train_run(choices: Choices, index: Index, folder: Path, started: float) -> Run:
    hardware = find_hardware(choices.values.get("device", "auto"))
    deadline = Deadline(started, choices["time"]) if choices["time"] else None
    with hardware.tuned():
        planned = plan(choices, index, hardware, deadline)
        draft = choices.recipe()
        teacher = Teacher(Path(draft.teacher), index.classes, draft.device) if draft.teacher else None
        known = _already_trained_on(planned, teacher)
        data = prepare(
            index,
            _preprocess(draft, planned),
            zoom_for(draft),
            draft.val_fraction,
            deadline,
            is_known=lambda digest: fingerprint(digest) in known,
        )
        fit_to_image_count(choices, planned, len(data.train), hardware)
        write_recipe(choices.recipe(), folder / files.RECIPE)
        announce(choices, data, planned)
        trained, validated = (frozenset(map(fingerprint, split.digests)) for split in (data.train, data.val))
        seen = Seen(data_identity(index), known | trained, validated)
        if overlap := seen.count_trained(data.val.digests + data.test.digests):
            note(f"The start or the teacher has learnt {overlap:,} of the scored images: the score will be too high.")
        metrics = {"teacher_top1": teacher.introduce(data.val)} if teacher else {}

        run = Run(folder, hardware.place(planned.model), planned.blueprint, Card(data.classes, data.preprocess))
        history = _train(run, choices.recipe(), data, hardware, teacher, deadline)
        metrics |= _calibrate_and_score(run, data, choices["lr"])
        _write_split(folder, index, data, seen)
        save_model(folder, run.model, run.blueprint, run.card)

    history.rows[-1]["val_top1"] = metrics["top1"]
    history.write(folder / files.HISTORY)
    facts = {
        "classes": data.classes,
        "train_images": len(data.train),
        "trained_on": seen.count_trained(data.val.digests),
        "unreadable": len(data.unreadable),
        "leaked": len(data.leaked),
        "steps": history.watch.steps,
        "temperature": run.card.temperature,
        "seconds": round(time.monotonic() - started, 2),
    }
    files.write_json(folder / files.METRICS, {"format_version": VERSION, **metrics, **facts})
    return run


def _train(
    run: Run, recipe: Recipe, data: Dataset, hardware: Hardware, teacher: Teacher | None, deadline: Deadline | None
) -> History:
    count, timed = len(data.train), None
    if deadline:
        deadline = _reserve_for_scoring(deadline, run, data, recipe)
        most_steps = round(most_useful_epochs(recipe.pretrained) * count / recipe.batch_size)
        timed = TimedPace(recipe, deadline.end, most_steps)
    batches = Batches(data.train, data.classes, recipe, hardware.device)
    with winograd(run.model) if recipe.winograd else nullcontext():
        task = Classify(run.model, run.blueprint, batches, recipe, hardware, teacher, deadline)
        pace = timed or fixed_pace(recipe, count)
        history = fit(task, recipe, hardware, pace, validate=lambda: scores(*_logits(run, data.val))["top1"])
    run.model.requires_grad_(True)
    if timed:
        write_recipe(timed.as_run(count), run.path / files.RECIPE)
        if timed.ended_early:
            note(f"Ending early, after {history.rows[-1]['epoch']:.0f} epochs: more would not help.")
        if timed.was_cut_short:
            note("The time ran out before the schedule ended, so the model is undertrained. Allow more time.")
    return history


def _calibrate_and_score(run: Run, data: Dataset, lr: float) -> dict[str, Any]:
    logits, labels = _logits(run, data.val)
    if not np.isfinite(logits).all():
        raise diverged("the network's outputs are not finite", lr)
    run.card = replace(run.card, temperature=fit_temperature(logits, labels))
    test = scores(*_logits(run, data.test)) if len(data.test) else {}
    return scores(logits, labels) | {f"test_{name}": value for name, value in test.items()}


def _logits(run: Run, split: Split) -> tuple[np.ndarray, np.ndarray]:
    return run.logits(split.views(), len(split), "Scoring"), split.labels(run.classes)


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


def _already_trained_on(planned: Plan, teacher: Teacher | None) -> frozenset[bytes]:
    """What a starting run or a teacher was trained on shapes this model too."""
    ancestors = [teacher.run.path] if teacher else []
    if planned.start and planned.start.card:
        ancestors.append(planned.start.path if planned.start.path.is_dir() else planned.start.path.parent)
    return frozenset().union(*(read_seen(path).trained for path in ancestors if (path / files.SPLIT).exists()))


def _write_split(folder: Path, index: Index, data: Dataset, seen: Seen) -> None:
    content: dict[str, Any] = {"format_version": VERSION, "root": str(index.root)}
    for name, split in (("train", data.train), ("val", data.val), ("test", data.test)):
        content[name] = {index.relative(sample): sample.label for sample in split.samples}
    content |= {"unreadable": data.unreadable, "leaked": data.leaked, "seen": seen.to_json()}
    files.write_json(folder / files.SPLIT, content, indent=1)
