"""The planner: `plan` before the images are decoded, and `adjust_to_data` once their number is known."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

from torch import nn

from .. import tricks
from ..data.dataset import Dataset
from ..errors import InputError
from ..hardware import Hardware
from ..models.spec import ModelSpec
from ..models.structure import Cost, batch_norms
from ..recipe import Draft, Recipe, Request
from ..recipe.options import MAY_CHANGE
from ..recipe.request import DATA
from .budget import Budget
from .constraints import settle_machine
from .measurements import Measurements
from .start import Start
from .survey import Survey

_BYTES_PER_ACTIVATION = 14  # With its norm's and its activation's copies, in float32.
_STEPS_OF_A_FULL_RATE = 200


class NetworkChoice(NamedTuple):
    """What a task's rules have settled on. `model` was built to try the options on, and is not trained."""

    model: nn.Module
    spec: ModelSpec
    cost: Cost
    start: Start | None


Rules = Callable[[Draft, Budget, Hardware], NetworkChoice]
"""A task's defaults. They fill in what the draft leaves unset, and refuse what cannot apply."""


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    spec: ModelSpec
    cost: Cost
    start: Start | None
    notes: tuple[str, ...]
    weight_scale: float  # The root mean square of a typical kernel.
    has_batch_norm: bool


def plan(
    request: Request, rules: Rules, data: Survey, hardware: Hardware, measured: Measurements | None = None
) -> Plan:
    draft = Draft(request)
    draft.values |= {"task": data.task, "masks": data.masks}
    if data.has_validation:
        draft.force("val_fraction", None, "the data has its own validation split", overridden_by=DATA)
    settle_machine(draft, hardware)
    budget = Budget(data, hardware.is_gpu, winograd=draft.winograd, **measured._asdict() if measured else {})
    model, spec, cost, start = rules(draft, budget, hardware)
    scale = median(weight.detach().square().mean().sqrt().item() for weight in model.parameters() if weight.ndim > 1)
    return Plan(draft.recipe(), spec, cost, start, tuple(draft.notes), scale, bool(batch_norms(model)))


def adjust_to_data(planned: Plan, request: Request, data: Dataset, new_share: float, hardware: Hardware) -> Plan:
    """The batch, the length and the learning rate. `new_share` of the images are new to the starting weights."""
    draft, images = Draft(request), len(data.train)
    draft.values, draft.notes = dict(vars(planned.recipe)), list(planned.notes)
    if images < 2:
        raise InputError("Only one image is left to train on, and a batch needs two. Add more, or cut it into tiles.")
    if draft.batch_size > images:
        draft.shrink("batch_size", images, f"there are only {images} training images")
    _settle_length(draft, images)
    _settle_accumulation(draft, planned.cost, hardware)
    if "lr" not in draft.given:
        recovery = planned.start.epochs_to_recover(planned.recipe, data.classes) if planned.start else 0
        _settle_lr(draft, planned, images, min(1, max(new_share, draft.epochs / recovery)) if recovery else 1)
    return replace(planned, recipe=draft.recipe(), notes=tuple(draft.notes))


def on_another_machine(stored: Recipe, request: Request, hardware: Hardware) -> Recipe:
    """A resumed run's recipe, with the few options that `resume` may change."""
    changes = {name: request.options[name] for name in MAY_CHANGE if name in request.options}
    draft = Draft(Request(from_file=stored.settings(), options=changes | {"device": str(hardware.device)}))
    settle_machine(draft, hardware)
    _refuse_small_parts(draft, hardware)
    return replace(stored, **{name: getattr(draft, name) for name in (*MAY_CHANGE, "winograd")})


def _settle_length(draft: Draft, images: int) -> None:
    if draft.pace:
        paced = sum(draft.pace) * draft.batch_size / images
        draft.values |= {"warmup_epochs": draft.warmup_epochs * (paced / draft.epochs), "epochs": paced}
    if draft.time:  # Only an estimate: the clock decides.
        draft.values["epochs"] = max(draft.epochs, draft.batch_size / images)
    epochs = draft.epochs
    if round(epochs * images / draft.batch_size) == 0:
        raise InputError(
            f"--epochs {epochs:g} is not one step of {draft.batch_size} out of {images:,} images. Raise it."
        )
    if draft.warmup_epochs >= (epochs if "warmup_epochs" in draft.given else epochs / 4):
        draft.shrink("warmup_epochs", epochs / 4, f"the run has only {epochs:g} epochs")


def _settle_accumulation(draft: Draft, cost: Cost, hardware: Hardware) -> None:
    local_batch = max(2, draft.batch_size // hardware.world.size)
    if "accumulate" not in draft.given:
        needed = local_batch * (cost.activations * _BYTES_PER_ACTIVATION * cost.trained_share(draft.freeze))
        draft.values["accumulate"] = max(1, min(math.ceil(needed / hardware.activation_memory), local_batch // 2))
    if draft.batch_size < 2 * hardware.world.size:
        draft.notes.append(f"A batch of {draft.batch_size} keeps only {draft.batch_size // 2} of the ranks busy.")
    _refuse_small_parts(draft, hardware)


def _refuse_small_parts(draft: Draft, hardware: Hardware) -> None:
    if draft.accumulate > max(2, draft.batch_size // hardware.world.size) // 2:
        draft.force("accumulate", 1, f"a batch of {draft.batch_size} has too few images for parts of two or more")


def _settle_lr(draft: Draft, planned: Plan, images: int, share: float) -> None:
    if "lr" in draft.preset and draft.optimizer in ("sgd", "nesterov"):
        draft.values["lr"] = tricks.linear_scaling(draft.preset["lr"], draft.batch_size, draft.preset["batch_size"])
        return
    lr = share * _default_lr(draft, planned, draft.epochs * images / draft.batch_size)
    draft.force("lr", float(f"{lr:.2g}"), "it is a rate for SGD")
    if draft.head_lr and "head_lr" not in draft.given:
        draft.values["head_lr"] = float(f"{share * draft.head_lr:.2g}")


def _default_lr(draft: Draft, planned: Plan, steps: float) -> float:
    # Batch norm makes a network indifferent to the scale of its weights, and so to large steps.
    factor = 1 if planned.has_batch_norm else 0.1
    if draft.optimizer in ("sgd", "nesterov", "lars"):
        base = 5.0 if draft.optimizer == "lars" else 0.2
        return tricks.linear_scaling(base * factor * (0.5 if draft.pretrained else 1), draft.batch_size)
    if not draft.pretrained:
        return (0.01 if draft.optimizer == "muon" else 3e-3) * factor
    # AdamW's steps do not scale with the weights, and pretrained weights differ tenfold in size.
    lr = min(6e-3, max(1e-5, planned.weight_scale * (0.02 if planned.has_batch_norm else 0.01)))
    small_batch = min(1, draft.batch_size / 32)
    if draft.depth and not planned.spec.head:
        # Its head magnifies small changes in the features, and fixed batch norms do not undo them.
        lr /= 50 if planned.has_batch_norm else 3
    if draft.fit_head:  # A few noisy steps at the full rate undo the features that the head was fitted to.
        return lr * (small_batch * min(1, steps / _STEPS_OF_A_FULL_RATE)) ** 0.5
    return lr * small_batch**0.25 if planned.spec.head else lr  # A backbone's batches are of a few large images.
