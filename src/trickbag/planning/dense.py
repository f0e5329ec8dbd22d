"""The plan of a detection or a segmentation run."""

import math
from dataclasses import replace

import numpy as np
from torch import nn

from ..data.annotations import AnnotatedIndex
from ..data.dataset import training_pool
from ..data.dense_batches import window_size
from ..data.preprocess import Preprocess
from ..deadline import Deadline
from ..errors import InputError
from ..hardware import Hardware
from ..models import create_model, traits
from ..models.backbone import Backbone, NoFeatureMaps
from ..models.head import BACKBONE, Head
from ..models.structure import Cost
from ..recipe import Choices
from ..recipe.choices import DATA
from . import constraints, defaults
from .anchors import box_sides, detection_head
from .budget import Budget, make_budget
from .network import build_network
from .plan import Plan, settle_start, settle_survey
from .start import Start, local_start

_SIDES = (800, 640, 512, 448, 384, 352, 320, 288, 256, 224, 192, 160, 128)
_MULTIPLE = 32
_MIN_BOX = 8  # In pixels; a tenth of the boxes may be smaller.
_MIN_EPOCHS = 12
_IMAGES_SHOWN = {"detect": 2400, "segment": 3000}  # In a run that is long enough for its size.
_EFFICIENCY = 0.7  # Of small batches and their heads, against a classifier's steps.
_WORK_OF_A_CLASSIFIERS = 1.5
_PIXELS_PER_STEP = 150_000  # On fewer, a step is mostly spent on the weights.
_HEAD_LR = 0.006
_MIN_WINDOW = 128

_ONE_LABEL = "it needs one label for a whole image"
_CLASSIFICATION_ONLY = {
    "mixup": (0.0, _ONE_LABEL),
    "cutmix": (0.0, _ONE_LABEL),
    "teacher": (None, _ONE_LABEL),
    "fit_head": (False, _ONE_LABEL),
    "trivial_augment": (False, "it moves pixels without their labels"),
    "whiten": (False, "it is for classification"),
    "cache_features": (False, "the head reads the frozen stages too"),
    "crop_fraction": (None, "prediction keeps the whole image"),
}
_NOT_FOR_DETECTION = {
    "label_smoothing": (0.0, "Faster R-CNN's losses are not smoothed"),
    "output_stride": (None, "a detector's backbone is not dilated"),
    "compile": (False, "the number of boxes changes in every step"),
}


def plan_dense(choices: Choices, index: AnnotatedIndex, hardware: Hardware, deadline: Deadline | None) -> Plan:
    task = index.task
    for option, (plain, because) in (_CLASSIFICATION_ONLY | (_NOT_FOR_DETECTION if task == "detect" else {})).items():
        choices.force(option, plain, because, overridden_by=DATA)
    choices.values |= {"task": task, "masks": index.masks}
    data = settle_survey(choices, index)
    constraints.settle_machine(choices, hardware)
    budget = make_budget(data, hardware, choices, deadline)
    name, start, continued = _settle_backbone(choices, task, hardware)
    choices.suggest(head_width=256 if hardware.is_gpu else 64)
    # Windows take their labels along, so only flips need the auxiliary head.
    choices.suggest(aux_head="flip" not in choices, flip=True, crop=True)
    if choices["flip"]:
        choices.suggest(alternate_flips=True)
    if "size" not in choices:
        choices.suggest(size=traits(name).size if traits(name).sized else _best_size(choices, name, index, budget))
    _settle_resize(choices, index)

    size = choices["size"]
    if choices["crop"]:  # A network of one size enlarges every crop, so they must stay near the whole.
        choices.suggest(crop_area=0.7 if traits(name).sized else _crop_area(choices, size))
    network, spec, _ = build_network(choices, name, start, [])
    constraints.check_size(network, name, size)
    backbone = _as_backbone(network, name, size)
    frozen = sum(stride <= 4 for stride in backbone.strides[:-1])
    if task == "segment":
        _dilate(choices, backbone, name, hardware)
    head = _head(choices, index, Preprocess(size, choices["resize"]))
    head = replace(continued, most_boxes=max(continued.most_boxes, head.most_boxes)) if continued else head
    model = head.attach(backbone, len(index.classes), size)
    if start and continued:
        kept = _load_head(model, start, index.classes, first_class=int(task == "detect"))
        choices.notes.append(f"Kept the head's rows of {kept} of {len(index.classes)} classes from {start.path}.")

    if choices["freeze"] > len(backbone.stages):
        choices.force("freeze", 0, f"{name} has {len(backbone.stages)} stages to freeze")
    choices.suggest(freeze=frozen)
    cost = budget.cost(model.get_submodule("backbone"), size)
    _suggest_optimisation(choices, budget, cost, task)
    if traits(name).sized:
        choices.force("start_size", 1.0, f"{name} cannot take the smaller sizes", overridden_by="model")
    constraints.settle_dependent_options(choices)
    return Plan(
        model,
        replace(spec, head=head),
        cost,
        start,
        start.epochs_to_recover(task, index.classes) if start and continued else 0,
    )


def _settle_backbone(choices: Choices, task: str, hardware: Hardware) -> tuple[str, Start | None, Head | None]:
    """The network's name and its start; and the head, if --model is a run of this task, which is trained further."""
    if choices["model"] and choices["backbone"]:
        loser, winner = ("backbone", "model") if "backbone" not in choices.options else ("model", "backbone")
        choices.force(loser, None, f"--{winner} names the network", overridden_by=winner)
    option = "backbone" if choices["backbone"] else "model"
    start = local_start(choices, option)
    head = start.spec.head if start and start.spec and option == "model" else None
    head = head if head and head.task == task else None
    name = start.spec.name if start and start.spec else choices[option]
    if not name:
        pretrained = "resnet50.a1_in1k" if hardware.is_gpu else "resnet18.a1_in1k"
        name = pretrained if choices["pretrained"] else "resnet34d" if hardware.is_gpu else "sprint32"
    settle_start(choices, start, name, option)
    named = choices[option] or name
    choices.values |= {"model": named, "backbone": None} if head else {"model": None, "backbone": named}
    if head and start and start.metadata:
        choices.suggest(size=start.metadata.preprocess.size, resize=start.metadata.preprocess.resize)
        for fixed, value in (("head_width", head.width), ("output_stride", head.output_stride)):
            choices.force(fixed, value, f"{start.path} has another", overridden_by="model")
    return name, start, head


def _as_backbone(network: nn.Module, name: str, size: tuple[int, int]) -> Backbone:
    try:
        return Backbone(network, size)
    except NoFeatureMaps:
        raise InputError(
            f"{name} gives no feature maps, so it cannot be a backbone. Try --backbone resnet18."
        ) from None


def _dilate(choices: Choices, backbone: Backbone, name: str, hardware: Hardware) -> None:
    own = max(backbone.strides)
    wanted = choices.values.get("output_stride", 8 if hardware.is_gpu else 16)
    if wanted and wanted < own and backbone.dilate(wanted, choices["size"]):
        choices.suggest(output_stride=wanted)
    elif "output_stride" not in choices or wanted != own:
        because = f"the stride of {name} is {own}" + (", and it cannot be dilated" if wanted and wanted < own else "")
        choices.force("output_stride", None, because, overridden_by="model")


def _head(choices: Choices, index: AnnotatedIndex, preprocess: Preprocess) -> Head:
    if index.task == "detect":
        return detection_head(training_pool(index), preprocess, choices["head_width"])
    return Head("segment", choices["head_width"], (4 if min(preprocess.size) >= 128 else 2,), choices["output_stride"])


def _load_head(model: nn.Module, start: Start, classes: list[str], first_class: int) -> int:
    """Layers with rows for each class, the background being `first_class` rows before them, are matched by name."""
    assert start.metadata
    state, before = model.state_dict(), {name: row for row, name in enumerate(start.metadata.classes, first_class)}
    pairs = [(row, before[name]) for row, name in enumerate(classes, first_class) if name in before]
    new, old = ([0] * first_class + [pair[side] for pair in pairs] for side in (0, 1))
    for key in state.keys() & start.tensors.keys():
        if key.startswith(("classifier.", "roi_heads.box_predictor.")):
            rows = start.tensors[key].unflatten(0, (first_class + len(before), -1))[old]
            state[key].unflatten(0, (first_class + len(classes), -1))[new] = rows
        elif not key.startswith(BACKBONE):
            state[key].copy_(start.tensors[key])
    return len(pairs)


def _crop_area(choices: Choices, size: tuple[int, int]) -> float | None:
    """A segmenter learns most from many small windows. A box must mostly fit into its window."""
    least = 0.5 if choices["task"] == "detect" else 0.05 if choices["device"] == "cpu" else 0.2
    usual = min(0.5, max(least, _MIN_WINDOW**2 / 2 / math.prod(size)))
    return choices.values.get("crop_area", round(usual, 2)) if choices["crop"] else None


def _settle_resize(choices: Choices, index: AnnotatedIndex) -> None:
    """Padding wastes work, and squashing is harmless unless it differs much from image to image."""
    shapes = np.array([sample.shape for sample in training_pool(index)])  # type: ignore[attr-defined]
    low, high = np.quantile(shapes[:, 0] / shapes[:, 1], [0.05, 0.95])
    best = "squash" if high / low < 1.75 else "pad"
    if choices.values.get("resize") == "crop":
        choices.force("resize", best, "it would cut off what is to be found; use pad or squash", overridden_by=DATA)
    choices.suggest(resize=best)


def _best_size(choices: Choices, name: str, index: AnnotatedIndex, budget: Budget) -> tuple[int, int]:
    """The largest at which the run can be long enough, but not so small that objects vanish."""
    data, stretch, probe = budget.data, budget.data.stretch, traits(name).size

    def shaped(side: int) -> tuple[int, int]:
        height, width = (max(1, round(length / _MULTIPLE)) * _MULTIPLE for length in (side / stretch, side * stretch))
        return height, width

    stride = choices["output_stride"] or (8 if budget.gpu else 16) if index.task == "segment" else None
    sketch = Head("segment", choices["head_width"], (4,), stride)  # A detector's head costs about as much.
    model = sketch.attach(_as_backbone(create_model(name), name, probe), 2, probe)
    cost = budget.cost(model.get_submodule("backbone"), probe)
    frozen = min(choices.values.get("freeze", 2), len(cost.before_stage) - 1)
    sizes = [shaped(side) for side in _SIDES if side <= data.side] or [shaped(max(64, data.side))]
    if index.task == "detect":
        sides = box_sides(training_pool(index), Preprocess(sizes[0], "squash"))
        small = np.quantile(np.sqrt(sides.prod(1)), 0.1)
        sizes = [size for size in sizes if small * size[0] / sizes[0][0] >= _MIN_BOX] or sizes[:1]
    wanted = max(_IMAGES_SHOWN[index.task], choices.values.get("epochs", _MIN_EPOCHS / 2) * data.images)
    work_a_pixel, trained = cost.multiply_adds / math.prod(probe), cost.trained_share(frozen)
    shown = {size: _affordable_images(choices, budget, work_a_pixel * math.prod(size), trained, size) for size in sizes}
    # Windows stop shrinking at some point, and below that a smaller size buys nothing.
    return next(size for size in sizes if shown[size] >= min(wanted, 0.75 * max(shown.values())))


def _affordable_images(choices: Choices, budget: Budget, work: float, trained: float, size: tuple[int, int]) -> float:
    step = work * _window_pixels(choices, size) / math.prod(size) * (1 + 2 * trained)
    return budget.for_fine_tuning(work) * (_EFFICIENCY if choices["time"] else _WORK_OF_A_CLASSIFIERS) / step


def _window_pixels(choices: Choices, size: tuple[int, int]) -> int:
    return math.prod(window_size(size, _crop_area(choices, size)))


def _suggest_optimisation(choices: Choices, budget: Budget, cost: Cost, task: str) -> None:
    images, trained = budget.data.images, cost.trained_share(choices["freeze"])
    epochs = _affordable_images(choices, budget, cost.multiply_adds, trained, choices["size"]) / images
    if choices["time"]:
        choices.suggest(epochs=min(epochs, defaults.max_useful_epochs(choices["pretrained"], task)))
    else:
        plenty = max(3 * _MIN_EPOCHS, min(100, 3 * _IMAGES_SHOWN[task] // images))
        choices.suggest(epochs=float(round(min(max(epochs, _MIN_EPOCHS), plenty))))
    # A short run gains more from many steps than from large ones.
    steps_of_sixteen = choices["epochs"] * images / 16
    is_small = 4 * _window_pixels(choices, choices["size"]) < _PIXELS_PER_STEP and steps_of_sixteen > 50
    choices.suggest(batch_size=16 if steps_of_sixteen > 1000 else 8 if steps_of_sixteen > 500 or is_small else 4)
    choices.suggest(optimizer="muon", weight_decay=0.05, ema=True, warmup_epochs=round(choices["epochs"] / 20, 3))
    if choices["optimizer"] in ("muon", "adamw") and "lr" not in choices.given:
        choices.suggest(head_lr=_HEAD_LR)
    if task == "segment":
        choices.suggest(balance=0.5)
