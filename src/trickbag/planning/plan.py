"""From the user's choices to a whole recipe and its network."""

import math
from dataclasses import dataclass

from torch import nn

from .. import tricks
from ..data.dataset import has_validation
from ..data.index import Index
from ..deadline import Deadline
from ..errors import InputError
from ..hardware import Hardware
from ..models import traits
from ..models.spec import ModelSpec
from ..models.structure import Cost, batch_norms, first_convs, heads, stages
from ..recipe import Choices
from ..recipe.choices import DATA
from . import constraints, defaults
from .budget import Budget, make_budget
from .network import build_network
from .start import Start, local_start
from .survey import Survey, survey

_BYTES_PER_ACTIVATION = 14  # With its norm's and its activation's copies, in float32.


@dataclass(frozen=True)
class Plan:
    model: nn.Module
    spec: ModelSpec
    cost: Cost
    start: Start | None
    epochs_to_recover: float = 0.0  # A shorter run carries on from a trained model, and could leave it worse.


def plan(choices: Choices, index: Index, hardware: Hardware, deadline: Deadline | None) -> Plan:
    """Settle all but what `fit_to_image_count` does, which needs the images decoded."""
    for option in ("backbone", "head_width", "head_lr", "output_stride"):
        choices.force(option, None, "it is for detection and segmentation", overridden_by=DATA)
    data = settle_survey(choices, index)
    start = local_start(choices)
    if start and start.spec and start.spec.head:
        raise InputError(f"{start.path} was trained to {start.spec.head.task}. Start from a classifier.")
    constraints.settle_machine(choices, hardware)
    budget = make_budget(data, hardware, choices, deadline)
    name = _settle_model_and_size(choices, start, budget)
    model, spec, kept_rows = build_network(choices, name, start, data.classes)
    cost = constraints.check_size(model, name, choices["size"], budget.cost)
    if start and start.metadata:
        choices.notes.append(f"Kept the head's rows of {kept_rows} of {len(data.classes)} classes from {start.path}.")

    if choices["freeze"] >= len(cost.before_stage):
        choices.force("freeze", 0, f"{name} has {len(cost.before_stage) - 1} stages to freeze")
    if not first_convs(model):
        choices.force("whiten", False, f"{name} does not start with a convolution", overridden_by="model")
    if len(heads(model)) != 1 or "bias" not in heads(model)[0].state_dict():
        choices.force("fit_head", False, f"the head of {name} is not one linear layer", overridden_by="model")
    if choices["pretrained"]:
        defaults.suggest_fine_tuning(choices, budget, cost, fragile=not start and bool(batch_norms(model)))
        # Batch norm's features shift as soon as it trains, and a head fitted to the old ones then misleads.
        features_hold = not batch_norms(model) or choices["freeze"] == len(stages(model)) > 0
        choices.suggest(fit_head=features_hold and not kept_rows and choices["epochs"] >= 1)
    else:
        defaults.suggest_scratch(choices, budget, model, cost)
    defaults.suggest_common(choices, data)
    if choices["start_size"] < 1:
        constraints.check_start_size(choices, model, name)
    constraints.settle_dependent_options(choices)
    constraints.settle_compilation(choices, budget, cost)
    constraints.settle_feature_cache(choices, model, cost, data, hardware)
    return Plan(model, spec, cost, start, start.epochs_to_recover("classify", data.classes) if start else 0)


def settle_survey(choices: Choices, index: Index) -> Survey:
    if has_validation(index):
        choices.force("val_fraction", None, "the data has its own validation split", overridden_by=DATA)
    return survey(index, choices["val_fraction"] or 0)


def fit_to_image_count(choices: Choices, planned: Plan, images: int, hardware: Hardware, new_share: float = 1) -> None:
    """`new_share` of the images are new to the starting weights."""
    if images < 2:
        raise InputError("Only one image is left to train on, and a batch needs two. Add more, or cut it into tiles.")
    if choices["batch_size"] > images:
        choices.shrink("batch_size", images, f"there are only {images} training images")
    batch_size, epochs = choices["batch_size"], choices["epochs"]
    if choices["pace"]:
        choices.values["warmup_epochs"] *= (paced := sum(choices["pace"]) * batch_size / images) / epochs
        choices.values["epochs"] = epochs = paced
    if choices["time"]:  # Only an estimate: the clock decides.
        choices.values["epochs"] = epochs = max(epochs, batch_size / images)
    if round(epochs * images / batch_size) == 0:
        raise InputError(f"--epochs {epochs:g} is not one step of {batch_size} out of {images:,} images. Raise it.")
    longest_warmup = epochs if "warmup_epochs" in choices.given else epochs / 4
    if choices["warmup_epochs"] >= longest_warmup:
        choices.shrink("warmup_epochs", epochs / 4, f"the run has only {epochs:g} epochs")

    bytes_an_image = planned.cost.activations * _BYTES_PER_ACTIVATION * planned.cost.trained_share(choices["freeze"])
    ranks_batch = max(2, batch_size // hardware.world.size)
    parts = math.ceil(ranks_batch * bytes_an_image / hardware.activation_memory)
    choices.suggest(accumulate=max(1, min(parts, ranks_batch // 2)))
    if batch_size < 2 * hardware.world.size:
        choices.notes.append(f"A batch of {batch_size} keeps only {batch_size // 2} of the ranks busy.")
    if choices["accumulate"] > ranks_batch // 2:
        choices.force("accumulate", 1, f"a batch of {batch_size} has too few images for parts of two or more")

    if "lr" not in choices.given:
        is_sgd = choices["optimizer"] in ("sgd", "nesterov")
        if "lr" in choices.preset and is_sgd:
            choices.values["lr"] = tricks.linear_scaling(choices.preset["lr"], batch_size, choices.preset["batch_size"])
        else:
            share = min(1, max(new_share, epochs / planned.epochs_to_recover)) if planned.epochs_to_recover else 1
            choices.force(
                "lr",
                float(f"{share * defaults.default_lr(choices, planned.model, epochs * images / batch_size):.2g}"),
                "it is a rate for SGD",
            )
            if choices["head_lr"] and "head_lr" not in choices.given:
                choices.values["head_lr"] = float(f"{share * choices['head_lr']:.2g}")


def settle_start(choices: Choices, start: Start | None, name: str | None, option: str = "model") -> None:
    """Whether the network that `option` names is pretrained, and what follows from that."""
    if start:
        source = option if start.path.is_dir() else "weights"
        choices.force("pretrained", True, f"the run starts from {start.path}", overridden_by=source)
    if name and start and start.path.is_file() and (choices[option] or "").partition(".")[0] != name.partition(".")[0]:
        choices.force(option, name, f"{start.path} holds a {name}")
    if name and choices["pretrained"] and not traits(name).pretrained and not start:
        choices.force("pretrained", False, f"{name} has no pretrained weights", overridden_by="model")
        choices.notes.append(f"{name} has no pretrained weights, so it is trained from scratch.")

    if choices["pretrained"]:
        for option, plain in (("zero_gamma", False), ("init", "default"), ("whiten", False)):
            choices.force(option, plain, "it would erase the pretrained weights", overridden_by="pretrained")
    else:
        for option, untrained in (("freeze", 0), ("fit_head", False)):
            choices.force(option, untrained, "the network is not pretrained", overridden_by="pretrained")


def _settle_model_and_size(choices: Choices, start: Start | None, budget: Budget) -> str:
    """Returns the network's name, which for a run folder is not the value of --model."""
    if start and start.spec and start.metadata:
        name: str | None = start.spec.name
        inherited = start.metadata.preprocess
        choices.suggest(size=inherited.size)
        if not choices.given.keys() & {"crop", "crop_fraction"}:
            choices.suggest(resize=inherited.resize)
    else:
        name = choices["model"] or (defaults.pretrained_model(choices, budget) if choices["pretrained"] else None)
    settle_start(choices, start, name)
    if name and "size" in choices.preset.keys() - choices.given.keys() and defaults.has_own_size(name):
        choices.force("size", traits(name).size, f"{name} is made for another size")
    defaults.suggest_size(choices, name, budget)
    defaults.suggest_start_size(choices, name)
    name = name or defaults.scratch_model(choices, budget)
    choices.suggest(model=name, whiten=name.startswith("sprint"))
    return name
