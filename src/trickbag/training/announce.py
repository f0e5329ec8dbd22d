"""Say what a run is about to do."""

from dataclasses import asdict

from ..audit import brief
from ..console import note
from ..data.dataset import Dataset
from ..planning.plan import Plan
from ..recipe import OPTIONS, Choices, Recipe
from ..recipe.options import MACHINE, spell
from .pace import step_count

_HEADS = {"classify": "", "detect": "detection by Faster R-CNN on ", "segment": "segmentation by an FCN on "}
_ALWAYS_SHOWN = {"size", "resize", "epochs", "batch_size", "optimizer", "lr", "schedule"}


def announce(choices: Choices, data: Dataset, planned: Plan) -> None:
    recipe = choices.recipe()
    counts = f"{len(data.train):,} training, {len(data.val):,} validation"
    counts += " (held out)" if recipe.val_fraction else ""
    counts += f", {len(data.test):,} test" if len(data.test) else ""
    note(f"Data: {len(data.classes):,} class{'es' * (len(data.classes) > 1)}; {counts} images.")
    for text in (*(brief(data) if recipe.task == "classify" else ()), *choices.notes):
        note(text)

    parameters = sum(parameter.numel() for parameter in planned.model.parameters())
    origin = "pretrained" if recipe.pretrained else "from scratch"
    guess = f"about {recipe.epochs:.1f} epochs" if recipe.epochs >= 1 else "under one epoch"
    length = guess if recipe.time else f"{step_count(recipe, len(data.train)):,} steps"
    note(
        f"Plan: {_HEADS[recipe.task]}{planned.spec.name} ({parameters / 1e6:.1f} M parameters, {origin}), "
        f"{length} on {recipe.device} in {recipe.precision}."
    )

    plain = asdict(Recipe())
    hidden = {*choices.given, "task", "model", "backbone", "pretrained", *(["epochs"] if recipe.time else [])}
    chosen = [
        spell(name, value)
        for name, value in asdict(recipe).items()
        if name not in hidden and OPTIONS[name].group != MACHINE
        if value is not None and (name in _ALWAYS_SHOWN or value != plain[name])
    ]
    if chosen:
        note(f"Chose: {' '.join(chosen)}")
