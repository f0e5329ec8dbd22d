"""One run, from its choices to its folder."""

import os
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..console import note
from ..data.batches import Batches, zoom_for
from ..data.dataset import Dataset, Split, prepare
from ..data.index import Index
from ..data.preprocess import Preprocess
from ..formats import VERSION
from ..planner import Plan, fit_to_image_count, plan
from ..recipe import OPTIONS, Choices, Recipe, write_recipe
from ..recipe.options import spell
from ..runs import folder as files
from ..runs.card import Card, Seen, data_identity, fingerprint
from ..runs.config import save_model
from ..runs.metrics import fit_temperature, scores
from ..runs.run import Run, read_seen
from ..tasks.classify import Classify
from ..tasks.teacher import Teacher
from .guards import diverged
from .hardware import find_hardware
from .loop import fit, step_count


def train_run(choices: Choices, index: Index, folder: Path, started: float) -> Run:
    hardware = find_hardware(choices.values.get("device", "auto"))
    with hardware.tuned():
        planned = plan(choices, index, hardware)
        draft = choices.recipe()
        teacher = Teacher(Path(draft.teacher), index.classes, draft.device) if draft.teacher else None
        data = prepare(index, _preprocess(draft, planned), zoom_for(draft), draft.val_fraction)
        fit_to_image_count(choices, planned, len(data.train), hardware)
        recipe = choices.recipe()
        write_recipe(recipe, folder / files.RECIPE)
        _announce(choices, recipe, data, planned)
        seen = _seen(index, data, planned, teacher)
        teacher_metrics = {"teacher_top1": teacher.introduce(data.val)} if teacher else {}

        model = hardware.place(planned.model)
        run = Run(folder, model, planned.blueprint, Card(data.classes, data.preprocess))

        def logits(split: Split) -> tuple[np.ndarray, np.ndarray]:
            return run.logits(split.views(), len(split), "Scoring"), split.labels(data.classes)

        batches = Batches(data.train, data.classes, recipe, hardware.device)
        task = Classify(model, planned.blueprint, batches, recipe, hardware, teacher)
        history = fit(task, recipe, hardware, validate=lambda: scores(*logits(data.val))["top1"])
        del task, batches
        model.requires_grad_(True)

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


def _preprocess(recipe: Recipe, planned: Plan) -> Preprocess:
    levels = planned.start.card.preprocess.levels if planned.start and planned.start.card else None
    return Preprocess(recipe.size, recipe.resize, recipe.crop_fraction or 1.0, levels)


def _announce(choices: Choices, recipe: Recipe, data: Dataset, planned: Plan) -> None:
    held_out = " (held out)" if recipe.val_fraction else ""
    test = f", {len(data.test):,} test" if len(data.test) else ""
    note(
        f"Data: {len(data.classes):,} classes; {len(data.train):,} training, {len(data.val):,} validation{held_out}{test} images."
    )
    for text in choices.notes:
        note(text)
    parameters = sum(parameter.numel() for parameter in planned.model.parameters())
    origin = "pretrained" if recipe.pretrained else "from scratch"
    note(
        f"Plan: {planned.blueprint.name} ({parameters / 1e6:.1f} M parameters, {origin}), "
        f"{step_count(recipe, len(data.train)):,} steps on {recipe.device} in {recipe.precision}."
    )
    always = {"size", "resize", "epochs", "batch_size", "optimizer", "lr", "schedule"}
    plain = asdict(Recipe())
    chosen = [
        spell(name, value)
        for name, value in asdict(recipe).items()
        if name not in {*choices.given, "model", "pretrained"} and OPTIONS[name].group != "machine"
        if value is not None and (name in always or value != plain[name])
    ]
    if chosen:
        note(f"Chose: {' '.join(chosen)}")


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
