"""From the user's choices to a whole recipe and its network."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from .. import tricks
from ..data.dataset import has_validation
from ..data.index import Index
from ..deadline import Deadline
from ..errors import InputError
from ..models import traits
from ..models.anatomy import Cost, batch_norms, heads, measure, stages
from ..models.blueprint import Blueprint
from ..recipe import Choices
from ..recipe.options import spell
from ..training.hardware import Hardware
from . import defaults
from .budget import Budget, make_budget
from .network import build_network
from .start import Start, local_start
from .survey import Survey, survey

_BYTES_AN_ACTIVATION = 14  # With its norm's and its activation's copies, in float32.
_WORK_THAT_REPAYS_COMPILING = 2e16
_CHANGE_PIXELS = ("crop", "color_jitter", "pca_noise", "trivial_augment", "random_erasing", "mixup", "cutmix")


@dataclass(frozen=True)
class Plan:
    model: nn.Module
    blueprint: Blueprint
    cost: Cost
    start: Start | None


def plan(choices: Choices, index: Index, hardware: Hardware, deadline: Deadline | None) -> Plan:
    """Settle all but what `fit_to_image_count` does, which needs the images decoded."""
    if has_validation(index):
        choices.force("val_fraction", None, "the data has its own validation split")
    data = survey(index, choices["val_fraction"] or 0)
    start = local_start(choices)
    _settle_machine(choices, hardware)
    budget = make_budget(data, hardware, choices, deadline)
    name = _settle_model_and_size(choices, start, budget)
    model, blueprint, kept_rows = build_network(choices, name, start, data.classes)
    _check_size(model, name, choices["size"])
    cost = budget.cost(model, choices["size"])
    if start and start.card:
        choices.notes.append(f"Kept the head's rows of {kept_rows} of {len(data.classes)} classes from {start.path}.")

    if choices["freeze"] >= len(cost.before_stage):
        choices.force("freeze", 0, f"{name} has {len(cost.before_stage) - 1} stages to freeze")
    if len(heads(model)) != 1 or "bias" not in heads(model)[0].state_dict():
        choices.force("fit_head", False, f"the head of {name} is not one linear layer", overridden_by="model")
    if choices["pretrained"]:
        defaults.suggest_fine_tuning(choices, budget, cost)
        # Batch norm's features shift as soon as it trains, and a head fitted to the old ones then misleads.
        features_hold = not batch_norms(model) or choices["freeze"] == len(stages(model)) > 0
        choices.suggest(fit_head=features_hold and not kept_rows)
    else:
        defaults.suggest_scratch(choices, budget, cost)
    defaults.suggest_common(choices, data)
    if choices["start_size"] < 1:
        _check_start_size(choices, model, name)
    _settle_dependent_options(choices)
    _settle_compilation(choices, budget, cost)
    _settle_feature_cache(choices, model, cost, data, hardware)
    return Plan(model, blueprint, cost, start)


def fit_to_image_count(choices: Choices, planned: Plan, images: int, hardware: Hardware) -> None:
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

    bytes_an_image = planned.cost.activations * _BYTES_AN_ACTIVATION * planned.cost.trained_share(choices["freeze"])
    parts = math.ceil(batch_size * bytes_an_image / hardware.activation_memory)
    choices.suggest(accumulate=max(1, min(parts, batch_size // 2)))
    if choices["accumulate"] > batch_size // 2:
        choices.force("accumulate", 1, f"a batch of {batch_size} has too few images for parts of two or more")

    if "lr" not in choices.given:
        is_sgd = choices["optimizer"] in ("sgd", "nesterov")
        if "lr" in choices.preset and is_sgd:
            choices.values["lr"] = tricks.linear_scaling(choices.preset["lr"], batch_size, choices.preset["batch_size"])
        else:
            lr = defaults.default_lr(choices, bool(batch_norms(planned.model)))
            choices.force("lr", float(f"{lr:.3g}"), "it is a rate for SGD")


def _settle_model_and_size(choices: Choices, start: Start | None, budget: Budget) -> str:
    """Returns the network's name, which for a run folder is not the value of --model."""
    if start:
        source = "model" if start.path.is_dir() else "weights"
        choices.force("pretrained", True, f"the run starts from {start.path}", overridden_by=source)
    if start and start.blueprint and start.card:
        if start.path.is_file() and choices["model"].partition(".")[0] != start.blueprint.name.partition(".")[0]:
            choices.force("model", start.blueprint.name, f"{start.path} holds a {start.blueprint.name}")
        name: str | None = start.blueprint.name
        inherited = start.card.preprocess
        choices.suggest(size=inherited.size)
        if "crop" not in choices.given:
            choices.suggest(resize=inherited.resize)
    else:
        name = choices["model"] or (defaults.PRETRAINED_MODEL if choices["pretrained"] else None)
    if name and choices["pretrained"] and not traits(name).pretrained and not start:
        choices.force("pretrained", False, f"{name} has no pretrained weights", overridden_by="model")
        choices.notes.append(f"{name} has no pretrained weights, so it is trained from scratch.")

    if choices["pretrained"]:
        for option, plain in (("zero_gamma", False), ("init", "default")):
            choices.force(option, plain, "it would erase the pretrained weights", overridden_by="pretrained")
    else:
        for option, untrained in (("freeze", 0), ("fit_head", False)):
            choices.force(option, untrained, "the network is not pretrained", overridden_by="pretrained")
    if name and "size" in choices.preset.keys() - choices.given.keys() and defaults.has_own_size(name):
        choices.force("size", traits(name).size, f"{name} is made for another size")
    defaults.suggest_size(choices, name, budget)
    defaults.suggest_start_size(choices, name)
    name = name or defaults.scratch_model(choices, budget)
    choices.suggest(model=name)
    return name


def _check_size(model: nn.Module, name: str, size: tuple[int, int]) -> None:
    try:
        measure(model, size)
    except (RuntimeError, AssertionError, ValueError) as error:
        usual = spell("size", traits(name).size)
        raise InputError(f"{name} cannot take images of {size[0]}x{size[1]} pixels. Try {usual}.") from error


def _check_start_size(choices: Choices, model: nn.Module, name: str) -> None:
    sizes = {tricks.progressive_size(done / 10, choices["size"], choices["start_size"]) for done in range(10)}
    try:
        for size in sizes:
            _check_size(model, name, size)
    except InputError:
        choices.force("start_size", 1.0, f"{name} cannot take the smaller sizes", overridden_by="model")


def _settle_dependent_options(choices: Choices) -> None:
    if choices["teacher"]:
        choices.values["teacher"] = str(Path(choices["teacher"]).expanduser().resolve())
    else:
        choices.force("temperature", None, "there is no --teacher")
    if not choices["flip"]:
        choices.force("alternate_flips", False, "flips are off", overridden_by="flip")
    if choices["crop"] and choices["crop_area"] == 1 and choices["shift"] == 0:
        choices.force("crop", False, "with --crop-area 1 and --shift 0 there is nothing to draw")
    elif not choices["crop"]:
        for option, nothing in (("crop_area", 1), ("shift", 0)):
            if choices[option] != nothing:
                choices.force(option, None, "random crops are off", overridden_by="crop")
        asked = choices.options
        if (
            asked.get("crop") is False
            and choices["resize"] == "crop"
            and not asked.keys() & {"resize", "crop_fraction"}
        ):
            choices.force("resize", "squash", "--no-crop keeps the edges", overridden_by="crop")
    if not choices["crop"]:
        choices.values |= {"crop_area": None, "shift": None}
    if choices["resize"] != "crop":
        overriding = "resize" if "resize" in choices.options else "crop"
        choices.force(
            "crop_fraction",
            None,
            f"--resize {choices['resize']} keeps the whole image",
            overridden_by=overriding,
        )
    if not choices["weight_decay"]:
        choices.force("bias_decay", False, "the weight decay is 0", overridden_by="weight_decay")
    if choices["optimizer"] == "nesterov" and not choices["momentum"]:
        choices.force("optimizer", "sgd", "the momentum is 0", overridden_by="momentum")


def _settle_machine(choices: Choices, hardware: Hardware) -> None:
    choices.values["device"] = str(hardware.device)
    if choices["precision"] == "float16" and not hardware.is_gpu and "precision" not in choices.given:
        choices.force("precision", hardware.fast_precision, "it is slow on a CPU")
    choices.suggest(precision=hardware.fast_precision, validate_every=int(hardware.is_gpu and not choices["time"]))
    if hardware.is_gpu or choices["precision"] != "float32":
        choices.force(
            "winograd", False, "it is for float32 on a CPU", overridden_by="device" if hardware.is_gpu else "precision"
        )
    elif choices["compile"]:
        choices.force("winograd", False, "the compiler brings its own convolutions", overridden_by="compile")
    choices.suggest(winograd=True)


def _settle_compilation(choices: Choices, budget: Budget, cost: Cost) -> None:
    if choices["dropout"]:
        choices.force("compile", False, "dropout's own random stream cannot be compiled", overridden_by="dropout")
    # Compiling takes about a minute for each size. On a CPU it gains nothing, and under --time it is not planned for.
    is_long = choices["epochs"] * budget.data.images * cost.multiply_adds > _WORK_THAT_REPAYS_COMPILING
    choices.suggest(compile=is_long and choices["device"].startswith("cuda") and not choices["time"])


def _settle_feature_cache(choices: Choices, model: nn.Module, cost: Cost, data: Survey, hardware: Hardware) -> None:
    if not choices.values.get("cache_features", True):
        return
    varying = [name for name in (*_CHANGE_PIXELS, "teacher") if choices[name]]
    varying += ["start_size"] * (choices["start_size"] < 1)
    if not choices["freeze"]:
        choices.force("cache_features", False, "no stage is frozen", overridden_by="freeze")
    elif varying:
        because = f"{spell(varying[0], choices[varying[0]])} needs the images in every step"
        choices.force("cache_features", False, because, overridden_by=varying[0])
    elif not _splits_exactly(model, stages(model)[choices["freeze"] - 1], choices["size"]):
        choices.force("cache_features", False, "the network cannot be cut there", overridden_by="model")
    else:
        sides = 2 if choices["flip"] else 1
        value_bytes = 4 if choices["precision"] == "float32" else 2
        needed = sides * data.images * cost.stage_outputs[choices["freeze"]] * value_bytes
        repays = choices["epochs"] + choices["fit_head"] > sides
        choices.suggest(cache_features=repays and needed <= hardware.activation_memory / 2)


@torch.no_grad()
def _splits_exactly(model: nn.Module, last: str, size: tuple[int, int]) -> bool:
    front, back = tricks.split_after(model.eval(), last)
    probe = torch.linspace(-2, 2, 3 * size[0] * size[1]).mul(97).sin().view(1, 3, *size)
    try:
        return torch.allclose(back(front(probe).clone()), model(probe), rtol=1e-4, atol=1e-6)
    except Exception:  # Whatever the network's own code makes of an input that it did not expect.
        return False
