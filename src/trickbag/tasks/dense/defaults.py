"""The defaults that detection and segmentation share. Each task's `DenseRules` says where it differs."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from torch import nn

from ...errors import InputError
from ...hardware import Hardware
from ...models import create_model, traits
from ...models.structure import Cost
from ...planning.budget import Budget
from ...planning.constraints import check_size, refuse_options, settle_dependent_options
from ...planning.network import settle_network
from ...planning.plan import NetworkChoice
from ...planning.start import Start, find_start, settle_start
from ...planning.survey import Survey
from ...recipe import Draft
from ...recipe.request import DATA
from .. import task_class
from .backbone import Backbone, NoFeatureMaps
from .batches import to_multiple, window_size
from .fpn import Head, build_fpn

_SIDES = (800, 640, 512, 448, 384, 352, 320, 288, 256, 224, 192, 160, 128)
Size = tuple[int, int]

MAX_DENSE_EPOCHS = 300.0  # Boxes and pixels have more to teach than one label, and an epoch shows only crops of them.
_MIN_EPOCHS = 12
_EFFICIENCY = 0.7  # Of small batches and their heads, against a classifier's steps.
_BUDGET_VS_CLASSIFIER = 1.5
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
    "cached_images": (None, "the head reads the frozen stages too"),
    "int8_features": (False, "the head reads the frozen stages too"),
    "crop_fraction": (None, "prediction keeps the whole image"),
}


class DenseRules(ABC):
    images_shown: ClassVar[int]  # In a run that is long enough for its size.

    def __call__(self, draft: Draft, budget: Budget, hardware: Hardware) -> NetworkChoice:
        refuse_options(draft, _CLASSIFICATION_ONLY)
        data = budget.data
        name, start, continued = _settle_backbone(draft, hardware)
        # Boxes and masks are cropped with the image, so only flips need the auxiliary head.
        draft.suggest(aux_head="flip" not in draft, flip=True, crop=True, head_width=256 if hardware.is_gpu else 64)
        if "size" not in draft:
            draft.suggest(size=traits(name).size if traits(name).sized else self._best_size(draft, name, budget))
        _settle_resize(draft, data)
        if draft.flip:
            draft.suggest(alternate_flips=True)
        if draft.crop:  # A network of one size enlarges every crop, so they must stay near the whole.
            draft.suggest(crop_area=0.7 if traits(name).sized else self._crop_area(draft, draft.size))

        network, spec = settle_network(draft, name, start, [])
        check_size(network.model, name, draft.size)
        backbone = _as_backbone(network.model, name, draft.size)
        early_stages = sum(stride <= 4 for stride in backbone.strides[:-1])
        spec = replace(spec, head={"task": data.task} | self.head(draft, budget, backbone, name, continued))
        task: Any = task_class(data.task)
        model, kept_rows = task.with_initial_head(backbone, spec, draft.recipe(), start, data.classes)
        if start and continued:
            draft.notes.append(f"Kept the head's rows of {kept_rows} of {len(data.classes)} classes from {start.path}.")
        if draft.freeze > len(backbone.stages):
            draft.force("freeze", 0, f"{name} has {len(backbone.stages)} stages to freeze")
        draft.suggest(freeze=early_stages)

        cost = budget.cost(model.get_submodule("backbone"), draft.size)
        self._suggest_optimisation(draft, budget, cost)
        if traits(name).sized:
            draft.force("start_size", 1.0, f"{name} cannot take the smaller sizes", overridden_by="model")
        settle_dependent_options(draft, crops_lose_labels=False)
        return NetworkChoice(model, spec, cost, start)

    @abstractmethod
    def head(self, draft: Draft, budget: Budget, backbone: Backbone, name: str, continued: Head | None) -> Head:
        """The head's part of the model spec. `continued` is that of the run which is trained further."""

    @abstractmethod
    def min_crop_area(self, draft: Draft) -> float: ...

    def output_stride(self, draft: Draft, budget: Budget) -> int | None:
        """What the backbone will be dilated to."""
        return None

    def usable_sizes(self, sizes: list[Size], data: Survey) -> list[Size]:
        return sizes

    def _best_size(self, draft: Draft, name: str, budget: Budget) -> Size:
        """The largest at which the run can be long enough."""
        data, stretch, probe = budget.data, budget.data.stretch, traits(name).size

        def shaped(side: int) -> Size:
            return to_multiple(side / stretch), to_multiple(side * stretch)

        # An FPN at stride 4 costs about as much as either task's head.
        sketch = {"width": draft.head_width, "strides": (4,), "output_stride": self.output_stride(draft, budget)}
        cost = budget.cost(build_fpn(_as_backbone(create_model(name), name, probe), sketch, probe), probe)
        trained = cost.trained_share(min(draft.values.get("freeze", 2), len(cost.before_stage) - 1))
        sides = [side for side in _SIDES if side <= data.side] or [max(64, data.side)]
        sizes = self.usable_sizes(list(map(shaped, sides)), data)
        wanted = max(self.images_shown, draft.values.get("epochs", _MIN_EPOCHS / 2) * data.images)
        per_pixel = cost.multiply_adds / math.prod(probe)
        shown = {at: self._affordable_images(draft, budget, per_pixel * math.prod(at), trained, at) for at in sizes}
        # Windows stop shrinking at some point, and below that a smaller size buys nothing.
        return next(size for size in sizes if shown[size] >= min(wanted, 0.75 * max(shown.values())))

    def _crop_area(self, draft: Draft, size: Size) -> float | None:
        usual = min(0.5, max(self.min_crop_area(draft), _MIN_WINDOW**2 / 2 / math.prod(size)))
        return draft.values.get("crop_area", round(usual, 2)) if draft.crop else None

    def _window_pixels(self, draft: Draft, size: Size) -> int:
        return math.prod(window_size(size, self._crop_area(draft, size)))

    def _affordable_images(self, draft: Draft, budget: Budget, work: float, trained: float, size: Size) -> float:
        step = work * self._window_pixels(draft, size) / math.prod(size) * (1 + 2 * trained)
        return budget.for_fine_tuning(work) * (_EFFICIENCY if draft.time else _BUDGET_VS_CLASSIFIER) / step

    def _suggest_optimisation(self, draft: Draft, budget: Budget, cost: Cost) -> None:
        images, trained = budget.data.images, cost.trained_share(draft.freeze)
        epochs = self._affordable_images(draft, budget, cost.multiply_adds, trained, draft.size) / images
        if draft.time:
            draft.suggest(epochs=min(epochs, MAX_DENSE_EPOCHS))
        else:
            plenty = max(3 * _MIN_EPOCHS, min(100, 3 * self.images_shown // images))
            draft.suggest(epochs=float(round(min(max(epochs, _MIN_EPOCHS), plenty))))
        # A short run gains more from many steps than from large ones.
        steps_of_sixteen = draft.epochs * images / 16
        is_small = 4 * self._window_pixels(draft, draft.size) < _PIXELS_PER_STEP and steps_of_sixteen > 50
        draft.suggest(batch_size=16 if steps_of_sixteen > 1000 else 8 if steps_of_sixteen > 500 or is_small else 4)
        draft.suggest(optimizer="muon", weight_decay=0.05, ema=True, warmup_epochs=round(draft.epochs / 20, 3))
        if draft.optimizer in ("muon", "adamw") and "lr" not in draft.given:
            draft.suggest(head_lr=_HEAD_LR)


def _settle_backbone(draft: Draft, hardware: Hardware) -> tuple[str, Start | None, Head | None]:
    """The network's name and its start; and the head, if --model is a run of this task, which is trained further."""
    if draft.model and draft.backbone:
        loser, winner = ("backbone", "model") if "backbone" not in draft.options else ("model", "backbone")
        draft.force(loser, None, f"--{winner} names the network", overridden_by=winner)
    option = "backbone" if draft.backbone else "model"
    start = find_start(draft, option)
    head = start.spec.head if start and start.spec and option == "model" else None
    head = head if head and head["task"] == draft.task else None
    name = start.spec.name if start and start.spec else getattr(draft, option)
    if not name:
        pretrained = "resnet50.a1_in1k" if hardware.is_gpu else "resnet18.a1_in1k"
        name = pretrained if draft.pretrained else "resnet34d" if hardware.is_gpu else "sprint32"
    settle_start(draft, start, name, option)
    named = getattr(draft, option) or name
    draft.values |= {"model": named, "backbone": None} if head else {"model": None, "backbone": named}
    if head and start and start.metadata:
        draft.suggest(size=start.metadata.preprocess.size, resize=start.metadata.preprocess.resize)
        for fixed, value in (("head_width", head["width"]), ("output_stride", head.get("output_stride"))):
            draft.force(fixed, value, f"{start.path} has another", overridden_by="model")
    return name, start, head


def _as_backbone(network: nn.Module, name: str, size: tuple[int, int]) -> Backbone:
    try:
        return Backbone(network, size)
    except NoFeatureMaps:
        raise InputError(f"{name} gives no feature maps, so it is no backbone. Try --backbone resnet18.") from None


def _settle_resize(draft: Draft, data: Survey) -> None:
    """Padding wastes work, and squashing is harmless unless it differs much from image to image."""
    shapes = np.array([sample.shape for sample in data.samples])  # type: ignore[attr-defined]
    low, high = np.quantile(shapes[:, 0] / shapes[:, 1], [0.05, 0.95])
    best = "squash" if high / low < 1.75 else "pad"
    if draft.values.get("resize") == "crop":
        draft.force("resize", best, "it would cut off what is to be found; use pad or squash", overridden_by=DATA)
    draft.suggest(resize=best)
