"""The `auto` recipe: general rules that fit the network, the size and the length of a run to its data.

Work is counted in multiply-adds, and a backward pass as two forward ones.
"""

import math

import torch

from ..models import create_model, traits
from ..models.anatomy import Cost, measure
from ..models.resnets import SLIM_WIDTHS
from ..recipe import Choices
from ..tricks import linear_scaling
from .survey import Survey

PRETRAINED_MODEL = "convnext_tiny.in12k_ft_in1k"
_GPU_SPEED = 50  # The work that a GPU is given, in CPUs.
_SIDES = (224, 192, 160, 128, 96)
_TOLERATED_IMBALANCE = 3
_PASSES_OF_A_SHORT_FINE_TUNING = 3
_EPOCHS_THAT_REPAY_AUGMENTATION = 8


def _fine_tuning_budget(data: Survey, gpu: bool) -> float:
    return 12e12 * max(1, data.images / 3000) ** 0.5 * (_GPU_SPEED if gpu else 1)


def _scratch_budget(data: Survey, size: tuple[int, int], gpu: bool) -> float:
    return 2.5e7 * (data.images * size[0] * size[1]) ** 0.75 * (_GPU_SPEED if gpu else 1)


def _shaped(side: int, data: Survey) -> tuple[int, int]:
    """A square, unless the images are far from square: then their shape, at the square's area."""
    stretch = math.sqrt(min(max(data.shape[1] / data.shape[0], 1 / 8), 8))
    if 1 / 2 < stretch**2 < 2:
        return side, side
    return max(16, round(side / stretch / 8) * 8), max(16, round(side * stretch / 8) * 8)


def has_own_size(name: str) -> bool:
    return traits(name).sized or name.startswith(("shake", "inception"))


def suggest_size(choices: Choices, name: str | None, data: Survey, gpu: bool) -> None:
    if "size" in choices:
        return
    native = round(math.sqrt(data.shape[0] * data.shape[1]))
    if name and has_own_size(name):
        choices.suggest(size=traits(name).size)
    elif not choices["pretrained"] or name is None:
        choices.suggest(size=_shaped(min(max(native, 16), 160 if gpu else 96), data))
    else:
        # Pretrained filters need some room, so small images are enlarged.
        sides = [side for side in _SIDES if side <= native * (4 if gpu else 2)] or [64]
        work = _work_a_pixel(name) * data.images * _PASSES_OF_A_SHORT_FINE_TUNING
        affordable = [side for side in sides if work * side**2 <= _fine_tuning_budget(data, gpu)]
        choices.suggest(size=_shaped(affordable[0] if affordable else sides[-1], data))


def scratch_model(choices: Choices, data: Survey, gpu: bool) -> str:
    """The widest slim ResNet that the budget lets train for long enough."""
    size = choices["size"]
    work = _scratch_budget(data, size, gpu) / (3 * data.images * (40 if gpu else 10))
    pixels = size[0] * size[1] * (4 if min(size) < 64 else 1)  # With the small stem, as if twice as large.
    names = [f"slimres{width}" for width in SLIM_WIDTHS]
    return [names[0], *(name for name in names if _work_a_pixel(name) * pixels <= work)][-1]


def _work_a_pixel(name: str) -> float:
    with torch.device("meta"):
        return measure(create_model(name), (224, 224)).multiply_adds / 224**2


def suggest_fine_tuning(choices: Choices, data: Survey, cost: Cost, gpu: bool) -> None:
    budget = _fine_tuning_budget(data, gpu)
    whole_epoch = 3 * cost.multiply_adds * data.images
    wanted = choices.values.get("epochs", 12)
    # Where the whole network is too slow, train the last half or less: the first stages know general things.
    is_slow = wanted * whole_epoch > budget and wanted < 20 and choices["reparam"] == "none"
    halves = [count for count in range(len(cost.before_stage)) if cost.trained_share(count) <= 0.56]
    choices.suggest(freeze=halves[0] if is_slow and halves else 0)

    trained = cost.trained_share(choices["freeze"])
    augmented_epochs = budget / (whole_epoch * (trained + (1 - trained) / 3))
    if augmented_epochs >= _EPOCHS_THAT_REPAY_AUGMENTATION:
        choices.suggest(epochs=float(min(wanted, int(augmented_epochs))))
    plain_epochs = (budget / whole_epoch - 1 / 3) / trained
    choices.suggest(epochs=float(max(2, min(4, int(plain_epochs)))))

    augments = choices["epochs"] >= _EPOCHS_THAT_REPAY_AUGMENTATION or not choices["freeze"]
    _suggest_augmentation(choices, data, augments, crop_area=0.5)
    choices.suggest(
        optimizer="adamw",
        batch_size=_batch_size(data, 64 if gpu else 32),
        weight_decay=0.05,
        warmup_epochs=choices["epochs"] / 10,
        label_smoothing=0.1,
    )


def suggest_scratch(choices: Choices, data: Survey, cost: Cost, gpu: bool) -> None:
    affordable = _scratch_budget(data, choices["size"], gpu) / (3 * cost.multiply_adds * data.images)
    choices.suggest(epochs=float(max(5, min(100, round(affordable)))))
    _suggest_augmentation(choices, data, True, crop_area=0.6 if choices["epochs"] < 30 else 0.35)
    choices.suggest(
        optimizer="muon",
        batch_size=_batch_size(data, 256 if gpu else 128),
        weight_decay=0.05,
        warmup_epochs=choices["epochs"] / 10,
        label_smoothing=0.1,
        ema=True,
    )


def _batch_size(data: Survey, most: int) -> int:
    """Smaller on little data, so that an epoch still has several steps."""
    return max(8, min(most, 2 ** int(math.log2(max(1, data.images / 8)))))


def _suggest_augmentation(choices: Choices, data: Survey, augments: bool, crop_area: float) -> None:
    given = choices.given
    choices.suggest(
        flip=augments or given.get("alternate_flips", False),
        crop=augments or "crop_area" in given or "shift" in given,
    )
    if choices["flip"]:
        choices.suggest(alternate_flips=True)
    if choices["crop"] and data.is_small and "crop_area" not in given:
        choices.suggest(crop_area=1.0, shift=0.0625)
    elif choices["crop"]:
        choices.suggest(crop_area=crop_area)
    # Random crops show the network a part of each image, so prediction must too.
    takes_parts = choices["crop"] and choices["crop_area"] < 1
    choices.suggest(resize="crop" if takes_parts or "crop_fraction" in given else "squash")
    if choices["resize"] == "crop":
        choices.suggest(crop_fraction=0.95 if takes_parts else 1.0)


def suggest_balance(choices: Choices, data: Survey) -> None:
    """Just enough that no class is drawn more than three times as often as another."""
    if data.imbalance > _TOLERATED_IMBALANCE:
        choices.suggest(balance=round(1 - math.log(_TOLERATED_IMBALANCE, data.imbalance), 2))


def default_lr(choices: Choices, has_batch_norm: bool) -> float:
    optimizer, batch_size = choices["optimizer"], choices["batch_size"]
    # Batch norm makes a network indifferent to the scale of its weights, and so to large steps.
    gentleness = 1 if has_batch_norm else 0.1
    if optimizer in ("sgd", "nesterov", "lars"):
        base = 5.0 if optimizer == "lars" else 0.2
        return linear_scaling(base * gentleness * (0.5 if choices["pretrained"] else 1), batch_size)
    if choices["pretrained"]:
        return 2e-3 * gentleness
    return (0.01 if optimizer == "muon" else 3e-3) * gentleness
