"""The `auto` recipe: general rules that fit the network, the size and the length of a run to its data."""

import math
from statistics import fmean, median

from torch import nn

from ..models import create_model, traits
from ..models.sprint import WIDTHS
from ..models.structure import Cost, batch_norms
from ..recipe import Choices
from ..tricks import linear_scaling
from ..tricks.muon import orthogonalizing_work
from ..tricks.progressive import progressive_costs
from .budget import Budget
from .survey import Survey

_PRETRAINED = "convnext_tiny.in12k_ft_in1k"
_PRETRAINED_IN_A_HURRY = "mobilenetv3_small_100.lamb_in1k"
_PASSES_OF_FITTING_A_HEAD = 1.3
_PASSES_OF_A_SHORT_RUN = 2000  # Of single images. With fewer, the small network learns what the large one never sees.
_STEPS_OF_A_FULL_RATE = 200
_SIDES = (224, 192, 160, 128, 96)
_TOLERATED_IMBALANCE = 3
_PASSES_OF_A_SHORT_FINE_TUNING = 3
_EPOCHS_THAT_REPAY_AUGMENTATION = 8
_EPOCHS_OF_A_WHOLE_FINE_TUNING = 12
_MIN_SAMPLES_TO_UNFREEZE, _MIN_SAMPLES_TO_UNFREEZE_ALL = 600, 6000  # Images times epochs.


def max_useful_epochs(pretrained: bool, task: str = "classify") -> float:
    """An image's boxes or pixels have more to teach than its one label, and an epoch shows only crops of them."""
    return 300.0 if task != "classify" else 30.0 if pretrained else 200.0


def has_own_size(name: str) -> bool:
    return traits(name).sized or name.startswith(("shake", "inception"))


def pretrained_model(choices: Choices, budget: Budget) -> str:
    """The accurate one, unless --time does not surely cover fitting a head to it, and some steps."""
    if not choices["time"]:
        return _PRETRAINED
    height, width = choices.values.get("size") or _shaped(_sides(budget)[-1], budget.data)
    work = _work_a_pixel(_PRETRAINED, budget) * height * width
    images = max(budget.data.images * _PASSES_OF_FITTING_A_HEAD, _PASSES_OF_A_SHORT_RUN)
    return _PRETRAINED if budget.surely_covers(images, work) else _PRETRAINED_IN_A_HURRY


def _sides(budget: Budget) -> list[int]:
    """The sizes worth fine-tuning at. Pretrained filters need some room, so small images are enlarged."""
    return [side for side in _SIDES if side <= budget.data.side * (4 if budget.gpu else 2)] or [64]


def suggest_size(choices: Choices, name: str | None, budget: Budget) -> None:
    if "size" in choices:
        return
    data = budget.data
    if name and has_own_size(name):
        choices.suggest(size=traits(name).size)
    elif name is None or not choices["pretrained"]:
        choices.suggest(size=_shaped(min(max(data.side, 48 if budget.gpu else 16), 160 if budget.gpu else 96), data))
    else:
        sides = _sides(budget)
        work_a_pixel = _work_a_pixel(name, budget)
        works = {side: work_a_pixel * side**2 for side in sides}
        passes = data.images * _PASSES_OF_A_SHORT_FINE_TUNING
        affordable = [side for side, work in works.items() if work * passes <= budget.for_fine_tuning(work)]
        choices.suggest(size=_shaped(affordable[0] if affordable else sides[-1], data))


def scratch_model(choices: Choices, budget: Budget) -> str:
    """The widest Sprint network that the budget lets train for long enough."""
    size = choices["size"]
    pixels = size[0] * size[1] * (4 if min(size) < 64 else 1)  # With the small stem, as if twice as large.
    names = [f"sprint{width}" for width in WIDTHS[1:]]
    enough = 40 if budget.gpu else 10
    affordable = [
        name for name in names if _scratch_epochs(choices, budget, _work_a_pixel(name, budget) * pixels) >= enough
    ]
    return affordable[-1] if affordable else names[0]


def suggest_scratch(choices: Choices, budget: Budget, model: nn.Module, cost: Cost) -> None:
    epochs = _scratch_epochs(choices, budget, cost.multiply_adds)
    choices.suggest(epochs=epochs if choices["time"] else float(max(5, min(100, round(epochs)))))
    _suggest_augmentation(choices, budget.data, True, crop_area=0.6 if choices["epochs"] < 30 else 0.35)
    # Muon learns most from a step, but on wide layers it takes longer than the step itself.
    muon = sum(orthogonalizing_work(weight) for weight in model.parameters() if weight.ndim > 1)
    muon_in_images = muon / (3 * cost.multiply_adds)
    choices.suggest(batch_size=_batch_size(budget.data, 256 if budget.gpu else 64 if muon_in_images < 32 else 128))
    choices.suggest(optimizer="muon" if muon_in_images < max(64, choices["batch_size"]) else "adamw", ema=True)
    if choices["optimizer"] == "muon":
        choices.suggest(momentum=0.8)


def suggest_start_size(choices: Choices, name: str | None) -> None:
    """Early training from scratch learns nothing that needs the full size."""
    if not choices["pretrained"] and min(choices["size"]) >= 96 and not (name and has_own_size(name)):
        choices.suggest(start_size=0.5)


def suggest_fine_tuning(choices: Choices, budget: Budget, cost: Cost, fragile: bool = False) -> None:
    """A `fragile` network has general features, and batch norms that a few steps disturb more than they teach."""
    passes = budget.for_fine_tuning(cost.multiply_adds) / (cost.multiply_adds * budget.data.images)

    def affordable_epochs(frozen: int, cached: bool) -> float:
        trained = cost.trained_share(frozen)
        if cached and passes > 1 + 2 * trained:
            return (passes - 1) / max(3 * trained, 0.01)
        return passes / (1 + 2 * trained)

    # Where the whole is too slow or too fragile, train the last half or less: the first stages know general things.
    wanted = choices.values.get("epochs", _EPOCHS_OF_A_WHOLE_FINE_TUNING)
    depths = [count for count, depth in enumerate(cost.depth_of_stage) if depth >= 0.44]
    shown = wanted * budget.data.images if fragile else math.inf
    if depths and choices["reparam"] == "none":
        if shown < _MIN_SAMPLES_TO_UNFREEZE and not choices["stochastic_depth"]:
            choices.suggest(freeze=depths[-1])
        elif shown < _MIN_SAMPLES_TO_UNFREEZE_ALL or affordable_epochs(0, False) < wanted < 20:
            too_slow = [count for count in depths[:-1] if choices["time"] and affordable_epochs(count, True) < 1]
            choices.suggest(freeze=depths[len(too_slow)])

    frozen = choices["freeze"]
    epochs = affordable_epochs(frozen, False)
    if epochs < _EPOCHS_THAT_REPAY_AUGMENTATION:
        epochs = min(affordable_epochs(frozen, True), _EPOCHS_THAT_REPAY_AUGMENTATION - 1)
        usual = max(2, min(4, int(epochs)))
    else:
        usual = min(_EPOCHS_OF_A_WHOLE_FINE_TUNING, int(epochs))
    choices.suggest(epochs=min(epochs, max_useful_epochs(True)) if choices["time"] else float(usual))

    augments = choices["epochs"] >= _EPOCHS_THAT_REPAY_AUGMENTATION or not frozen
    _suggest_augmentation(choices, budget.data, augments, crop_area=0.5)
    choices.suggest(optimizer="adamw", batch_size=_batch_size(budget.data, 64 if budget.gpu else 32))


def suggest_common(choices: Choices, data: Survey) -> None:
    choices.suggest(weight_decay=0.05, warmup_epochs=round(choices["epochs"] / 10, 3), label_smoothing=0.1)
    if data.imbalance > _TOLERATED_IMBALANCE:
        # Just enough that no class is drawn more than three times as often as another.
        choices.suggest(balance=round(1 - math.log(_TOLERATED_IMBALANCE, data.imbalance), 2))


def default_lr(choices: Choices, model: nn.Module, steps: float) -> float:
    optimizer, batch_size = choices["optimizer"], choices["batch_size"]
    # Batch norm makes a network indifferent to the scale of its weights, and so to large steps.
    gentleness = 1 if batch_norms(model) else 0.1
    if optimizer in ("sgd", "nesterov", "lars"):
        base = 5.0 if optimizer == "lars" else 0.2
        return linear_scaling(base * gentleness * (0.5 if choices["pretrained"] else 1), batch_size)
    if choices["pretrained"]:
        # AdamW's steps do not scale with the weights, and pretrained weights differ tenfold in size.
        sizes = [weight.detach().square().mean().sqrt().item() for weight in model.parameters() if weight.ndim > 1]
        # Boxes and masks come in far smaller batches than the 32 that these shares are for.
        caution = 1 if choices["task"] == "classify" else min(1, batch_size / 32) ** 0.25
        if choices["fit_head"]:  # A few noisy steps at the full rate undo the features that the head was fitted to.
            caution *= (min(1, batch_size / 32) * min(1, steps / _STEPS_OF_A_FULL_RATE)) ** 0.5
        return min(6e-3, max(1e-5, median(sizes) * (0.02 if batch_norms(model) else 0.01))) * caution
    return (0.01 if optimizer == "muon" else 3e-3) * gentleness


def _scratch_epochs(choices: Choices, budget: Budget, image_work: float) -> float:
    step_share = fmean(progressive_costs(choices["size"], choices["start_size"]))
    epochs = budget.for_scratch(choices["size"], image_work) / (3 * image_work * step_share * budget.data.images)
    return min(epochs, max_useful_epochs(False))


def _work_a_pixel(name: str, budget: Budget) -> float:
    height, width = traits(name).size
    return budget.cost(create_model(name), (height, width)).multiply_adds / (height * width)


def _shaped(side: int, data: Survey) -> tuple[int, int]:
    """A square, unless the images are far from square: then their shape, at the square's area."""
    stretch = data.stretch
    if 1 / 2 < stretch**2 < 2:
        return side, side
    return max(16, round(side / stretch / 8) * 8), max(16, round(side * stretch / 8) * 8)


def _batch_size(data: Survey, most: int) -> int:
    """Smaller on little data, so that an epoch still has several steps."""
    return max(8, min(most, 2 ** int(math.log2(max(1, data.images / 8)))))


def _suggest_augmentation(choices: Choices, data: Survey, augments: bool, crop_area: float) -> None:
    given = choices.given
    asked = {"flip": given.get("alternate_flips", False), "crop": "crop_area" in given or "shift" in given}
    # Whoever asks for flips or crops knows that they keep the labels. The planner cannot know.
    unasked = [name for name in asked if name not in choices and not asked[name]]
    choices.suggest(**{name: augments or is_asked for name, is_asked in asked.items()})
    choices.suggest(aux_head=any(choices[name] for name in unasked))
    if choices["flip"]:
        choices.suggest(alternate_flips=True)
    if choices["crop"] and data.is_small and "crop_area" not in given:
        choices.suggest(crop_area=1.0, shift=0.0625)
    elif choices["crop"]:
        choices.suggest(crop_area=crop_area)
    # A head that learns from parts of each image must be shown a part in prediction too.
    takes_parts = choices["crop"] and choices["crop_area"] < 1 and not choices["aux_head"]
    choices.suggest(resize="crop" if takes_parts or "crop_fraction" in given else "squash")
    if choices["resize"] == "crop":
        choices.suggest(crop_fraction=0.95 if takes_parts else 1.0)
