"""The comparisons that a study makes, and the paper's ladders of them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import InputError
from ..recipe import PRESETS, flag

Values = dict[str, Any]  # Options by name; in a change, None takes one away.
_FULL = PRESETS["bag-of-tricks"]
_LONGER_WITH_MIXUP = _FULL["epochs"] / PRESETS["efficient"]["epochs"]
_TEACHERS_DEPTH = {18: 34, 26: 50, 34: 50, 50: 152, 101: 152, 152: None}


@dataclass(frozen=True)
class Comparison:
    """The base with the changes `on`, against the base with the changes `off`."""

    name: str
    factor: str  # Comparisons of one factor exclude each other in the best recipe.
    on: Values = field(default_factory=dict)
    off: Values = field(default_factory=dict)
    is_of_values: bool = False  # From --vary.
    after: str | None = None  # In a ladder, the step whose changes both sides have.
    teacher: Values | None = None  # The changes, on top of those, that train a teacher for the side `on`.
    paper: float | None = None  # The change in top-1 that the paper reports.
    impossible: str | None = None  # Why it cannot be made here.


@dataclass(frozen=True)
class Ladder:
    preset: str
    arms: int
    start: Values  # What the steps will change.
    model: Callable[[str | None], str]  # The first step's network, from the user's.
    steps: Callable[[Values, str | None], list[Comparison]]

    def needs(self, options: Values, model: str | None) -> Values:
        if taken := [name for name in self.start if name in options]:
            raise InputError(f"{flag(taken[0])} is one of the ladder's steps. Leave it out, or use --vary.")
        return self.start | {"model": self.model(model)}


def _stacked(*steps: tuple[str, Values, float]) -> list[Comparison]:
    before = [None, *(name for name, _, _ in steps)]
    return [Comparison(name, "ladder", on, after=before[n], paper=paper) for n, (name, on, paper) in enumerate(steps)]


def _efficient(base: Values, low_precision: str | None) -> list[Comparison]:
    *steps, last = _stacked(
        ("large-batch", {"batch_size": 4 * base["batch_size"]}, -0.70),
        ("warm-up", {"warmup_epochs": min(_FULL["warmup_epochs"], base["epochs"] / 4)}, 0.76),
        ("zero-gamma", {"zero_gamma": True}, 0.44),
        ("no-bias-decay", {"bias_decay": False}, -0.34),
        ("low-precision", {"precision": low_precision if base["device"] == "cpu" else "float16"}, 0.18),
    )
    return [*steps, last if last.on["precision"] else replace(last, impossible="this CPU has no 16-bit arithmetic.")]


def _tweaks(base: Values, _: str | None) -> list[Comparison]:
    papers = {"b": 0.45, "c": 0.21, "d": 0.29}
    return _stacked(*((f"resnet-{kind}", {"model": base["model"][:-1] + kind}, papers[kind]) for kind in papers))


def _refinements(base: Values, _: str | None) -> list[Comparison]:
    cosine, smoothing, mixup = _stacked(
        ("cosine-decay", {"schedule": "cosine"}, 0.75),
        ("label-smoothing", {"label_smoothing": _FULL["label_smoothing"]}, 0.40),
        ("mixup", {"mixup": _FULL["mixup"], "epochs": base["epochs"] * _LONGER_WITH_MIXUP}, 0.84),
    )
    depth = _TEACHERS_DEPTH.get(resnet_depth(base["model"]))
    teacher = {"model": f"resnet{depth}d"} if depth else {"epochs": 2 * _LONGER_WITH_MIXUP * base["epochs"]}
    distilled = Comparison("distillation", "ladder", {}, after=smoothing.name, teacher=teacher, paper=0.36)
    both = replace(distilled, name="distillation-after-mixup", after=mixup.name, paper=0.14)
    return [cosine, smoothing, distilled, mixup, both]


def resnet_depth(model: str) -> int:
    found = re.fullmatch(r"resnet(\d+)[abcd]?", model)
    return int(found[1]) if found else 0


def _original_resnet(model: str | None) -> str:
    if (depth := resnet_depth(model or "resnet50")) not in _TEACHERS_DEPTH:
        names = ", ".join(f"resnet{depth}" for depth in _TEACHERS_DEPTH)
        raise InputError(f"The tweaks are changes to a ResNet. Give --model one of {names}, not {model}.")
    return f"resnet{depth}a"


LADDERS = {
    "efficient": Ladder(
        "baseline",
        6,
        {"warmup_epochs": 0.0, "zero_gamma": False, "bias_decay": True, "precision": "float32"},
        lambda model: model or "resnet50a",
        _efficient,
    ),
    "tweaks": Ladder("efficient", 4, {}, _original_resnet, _tweaks),
    "refinements": Ladder(
        "efficient",
        9,  # With the teachers and the longer runs.
        {"schedule": "step", "label_smoothing": 0.0, "mixup": 0.0, "teacher": None, "temperature": None},
        lambda model: model or "resnet50d",
        _refinements,
    ),
}
TEMPERATURE = _FULL["temperature"]
