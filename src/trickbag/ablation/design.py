"""A study's plan: the base, every arm and what is compared. Made once and stored, so a restart changes nothing."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path

from ..deadline import Deadline
from ..errors import InputError, explaining_lack_of_memory
from ..hardware import find_hardware
from ..recipe import Recipe, Request
from ..recipe.options import parse_options
from ..recipe.table import A_RUN
from ..runs.folder import read_json, reading, write_versioned
from ..tasks import outputs_class, task_class
from ..training.fit import MIN_STEPS
from ..training.setup import DatasetCache, announce, set_up
from .arms import Arm, ArmFactory
from .ladders import Comparison, Values
from .questions import Questions
from .timing import FORWARD_SHARE

MAX_CONFIRMATIONS = 3
_SHARE_PLANNED = 0.9  # Of a time budget: a few steps do not time a run exactly.


@dataclass(frozen=True)
class Pair:
    name: str
    factor: str
    on: str  # The arms' keys.
    off: str
    paper: float | None


@dataclass
class Design:
    metric: str
    base: Values
    seeds: int
    data: int  # A checksum of the images, their labels and the split.
    arms: dict[str, Arm] = field(default_factory=dict)
    teachers: dict[str, Arm] = field(default_factory=dict)
    pairs: list[Pair] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    near_copies: bool = False  # Whether its split keeps them together. Studies of release 0.1.0 do not say.

    @property
    def sign(self) -> int:
        """Times this, a higher score is a better one."""
        return 1 if outputs_class(self.base["task"]).higher_is_better else -1

    def total(self, seeds: int, cost: Callable[[Arm], float]) -> float:
        """Over all runs. The winner is not known yet, so it counts as an average arm."""
        rounds = seeds + min(seeds, MAX_CONFIRMATIONS) / len(self.arms)
        return sum(map(cost, self.teachers.values())) + rounds * sum(map(cost, self.arms.values()))

    def runs(self, seeds: int) -> int:
        return round(self.total(seeds, lambda _: 1))

    def seconds(self, seeds: int) -> float:
        """Of all runs one after another."""
        cached = [arm for arm in self.arms.values() if arm.feature_seconds]
        stretches = [next(alike).feature_seconds for _, alike in groupby(cached, lambda arm: arm.feature_kind)]
        features = sum(stretches) * (seeds if len(stretches) > 1 else 1)
        return self.total(seeds, lambda arm: arm.seconds) + features

    def write(self, path: Path) -> None:
        write_versioned(path, asdict(self))

    @classmethod
    def read(cls, path: Path) -> "Design":
        with reading(path):
            stored = read_json(path)
            for arms in (stored["arms"], stored["teachers"]):
                arms |= {key: Arm(**arm | {"values": parse_options(arm["values"])}) for key, arm in arms.items()}
            stored |= {"base": parse_options(stored["base"]), "pairs": [Pair(**pair) for pair in stored["pairs"]]}
            return cls(**stored)


class _Allowance(Deadline):
    """One run's share of a study's budget, for the planner. No clock runs on it, since decoding is shared."""

    def left(self) -> float:
        return self.budget

    def require(self, seconds: float, work: str) -> None:
        pass


def make_design(
    request: Request, questions: Questions, datasets: DatasetCache, deadline: Deadline | None, ranks: int
) -> Design:
    """`request` is the user's, with what the questions need already added."""
    hardware = find_hardware(request.given.get("device", "auto"))
    allowance = None
    if deadline:
        runs = questions.expected_arms * questions.seeds + MAX_CONFIRMATIONS
        allowance = _Allowance(time.monotonic(), max(1.0, deadline.left()) * ranks / runs)
    base = replace(request, defaults=request.defaults | {"validate_every": 0})
    with hardware.tuned(), explaining_lack_of_memory():
        task = set_up(base, datasets, hardware, allowance)
    factory = ArmFactory(datasets, request, task.recipe.settings(), datasets.checksum(task.setup))
    low_precision = None if hardware.fast_precision == "float32" else hardware.fast_precision

    def around_the_base() -> Design:
        design = Design(task.outputs.metric, factory.base, questions.seeds, factory.data_checksum, near_copies=True)
        _add_arms(design, factory, questions.comparisons(factory.base, low_precision), questions)
        return design

    design = around_the_base()
    if deadline:
        factory.rebase({"epochs": _affordable_epochs(design, deadline, ranks, task.image_count)})
        design = around_the_base()
        task.recipe = Recipe.restore(design.base)
    announce(task, request)
    design.notes += [f"The base: {warning}" for warning in task.setup.warnings()]
    return design


def _add_arms(design: Design, factory: ArmFactory, comparisons: list[Comparison], questions: Questions) -> None:
    stacked: dict[str | None, Values] = {None: {}}  # The changes up to each step of a ladder.
    for comparison in comparisons:
        below = stacked[comparison.name] = stacked[comparison.after]
        try:
            on, off, teacher = _arms_of(comparison, below, factory)
            same = [pair.name for pair in design.pairs if (pair.on, pair.off) == (on.key, off.key)]
            if same and questions.asks_for_all:
                raise InputError(f"in this recipe it is the same as {same[0]}.")
        except InputError as error:
            if questions.tricks or questions.vary:
                raise InputError(f"{comparison.name} cannot be studied: {error}") from None
            design.skipped.append({"name": comparison.name, "reason": str(error)})
            continue
        stacked[comparison.name] = below | comparison.on
        if teacher:
            design.teachers[teacher.key] = teacher
        for arm in (off, on):
            design.notes += [f"{comparison.name}: {text}" for text in arm.notes]
            design.arms.setdefault(arm.key, arm)
        design.pairs.append(Pair(comparison.name, comparison.factor, on.key, off.key, comparison.paper))
    if questions.tricks:  # Even where no trick has it on either side: the best recipe must beat it.
        base = factory.arm({})
        design.arms.setdefault(base.key, base)
    if not design.pairs:
        raise InputError(f"Nothing can be compared: {design.skipped[0]['reason']}")


def _arms_of(comparison: Comparison, below: Values, factory: ArmFactory) -> tuple[Arm, Arm, Arm | None]:
    """With the change, without it, and the teacher of the first. Raises InputError if they cannot be compared."""
    if comparison.impossible or A_RUN in comparison.on.values():
        raise InputError(comparison.impossible or "there is no --teacher.")
    on, off = factory.arm(below | comparison.on), factory.arm(below | comparison.off)
    teacher = factory.arm(below | comparison.teacher) if comparison.teacher else None
    if teacher:
        on = replace(on, teacher=teacher.key, epoch_seconds=on.epoch_seconds + teacher.epoch_seconds * FORWARD_SHARE)
    if on.key == off.key and not comparison.is_of_values:
        raise InputError("it changes nothing in this recipe.")
    return on, off, teacher


def _affordable_epochs(design: Design, deadline: Deadline, ranks: int, images: int) -> float:
    """All arms take as many epochs, so that a costly trick shows its cost in seconds and not in accuracy."""
    training = design.total(design.seeds, lambda arm: arm.epoch_seconds * arm.values["epochs"])
    fixed, an_epoch = design.seconds(design.seeds) - training, training / design.base["epochs"]
    # The last runs of each stage leave some ranks idle.
    runs = design.runs(design.seeds)
    speed = _SHARE_PLANNED * ranks * runs / (runs + (2 + bool(design.teachers)) * (ranks - 1))
    fixed += fixed / runs * len(design.arms) * ranks / 2  # The arms are planned once more.
    fewest = MIN_STEPS * max(arm.values["batch_size"] for arm in design.arms.values()) / images
    if (needed := (fixed + fewest * an_epoch) / speed) > deadline.left():
        raise InputError(
            f"--time {deadline.budget:g}s is too short for {runs} runs: even a few steps of each would end after "
            f"about {deadline.budget - deadline.left() + needed:,.0f} s. Allow more time, or fewer --tricks or --seeds."
        )
    most = task_class(design.base["task"]).max_epochs(design.base["pretrained"])
    epochs = min((deadline.left() * speed - fixed) / an_epoch, most)
    return float(f"{epochs:.3g}")
