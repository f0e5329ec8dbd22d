"""From changes of the base to whole recipes, and how long a run of each takes."""

import hashlib
import json
import time
from collections import deque
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

from ..console import quiet
from ..data.index import Index
from ..deadline import Deadline
from ..errors import InputError
from ..hardware import Hardware, explaining_lack_of_memory, find_hardware
from ..recipe import TRICKS, Choices, Recipe, flag
from ..runs.folder import WEIGHTS
from ..tasks.classify import HEAD_FIT_IMAGES
from ..training.inventory import checksum
from ..training.job import make_work
from ..training.loop import Trainer
from ..training.work import TEACHER, Work
from ..tricks.progressive import progressive_costs
from .comparison import Values

_LENGTH = ("epochs", "warmup_epochs")
_SPEED_ONLY = [trick.option for trick in TRICKS.values() if trick.speed_only]
_OF_A_NETWORK = (
    "lr",
    "head_lr",
    "accumulate",
    "whiten",
    "zero_gamma",
    "small_stem",
    "freeze",
    "fit_head",
    "output_stride",
)
# What has no meaning apart from another option is chosen anew when that one changes, unless the user set it.
_FOLLOWS = {
    "model": (*_OF_A_NETWORK, "pretrained"),
    "backbone": (*_OF_A_NETWORK, "pretrained"),
    "pretrained": (*_OF_A_NETWORK, "init"),
    "optimizer": ("lr", "head_lr", "momentum"),
    "batch_size": ("lr", "accumulate"),
    "size": ("accumulate",),
    "epochs": ("warmup_epochs",),
    "crop": ("crop_area", "shift"),
    "crop_area": ("crop",),
    "shift": ("crop",),
}


@dataclass(frozen=True)
class Arm:
    values: Values  # The whole recipe.
    changes: Values
    fixed_seconds: float
    epoch_seconds: float
    feature_seconds: float = 0.0  # Runs in a row that have the same frozen features spend these once.
    teacher: str | None = None  # The key of the arm that is trained first, to teach this one.
    sources: str = ""  # A digest of the local weights that it starts or learns from.
    notes: list[str] = field(default_factory=list)

    @property
    def key(self) -> str:
        return _key(self.values | {"taught by": self.teacher})

    @property
    def feature_kind(self) -> tuple[object, ...]:
        return tuple(map(self.values.get, ("model", "weights", "freeze", "size", "resize", "flip", "precision")))

    @property
    def seconds(self) -> float:
        return self.fixed_seconds + self.epoch_seconds * self.values["epochs"]


class Allowance(Deadline):
    """One run's share of a study's budget, for the planner. No clock runs on it, since decoding is shared."""

    def left(self) -> float:
        return self.budget

    def require(self, seconds: float, work: str) -> None:
        pass


class Workshop:
    """Makes arms around one base. `given` are the user's own options, which no arm chooses anew."""

    def __init__(self, index: Index, preset: str, given: Values, base: Values) -> None:
        self.index, self.preset, self.given, self.base = index, preset, given, base
        self.data: int | None = None
        self._arms: dict[str, Arm] = {}
        self._timings: dict[str, tuple[float, float, float]] = {}

    def rebase(self, changes: Values) -> None:
        self.base = self.arm(changes).values
        self._arms.clear()

    def arm(self, changes: Values) -> Arm:
        """Raises InputError if the changes cannot apply."""
        changes = {
            name: value for name, value in changes.items() if value != self.base.get(name) or name in followers(changes)
        }
        if (asked := _key(changes)) not in self._arms:
            released = ({*_SPEED_ONLY, *followers(changes)} - self.given.keys()) | changes.keys()
            released |= {"temperature"} if changes.get("teacher", True) is None else set()
            choices = Choices(changes, self.preset, {k: v for k, v in self.base.items() if k not in released})
            self._arms[asked] = self._make(choices, changes)
        return self._arms[asked]

    def _make(self, choices: Choices, changes: Values) -> Arm:
        hardware = find_hardware(choices["device"])
        with hardware.tuned(), explaining_lack_of_memory(), quiet():
            started = time.monotonic()
            work = make_work(choices, self.index, hardware, None)
            set_up = time.monotonic() - started
            self.require_same_data(work, "it would move the validation split, which all arms share.")
            values = settled(choices)
            if "pretrained" not in changes and values["pretrained"] != self.base["pretrained"]:
                raise InputError(
                    "only one of the networks has pretrained weights. Add --no-pretrained to compare them from scratch."
                )
            timed = _key({name: value for name, value in values.items() if name not in _LENGTH})
            if timed not in self._timings:
                fixed, epoch, features = _rehearse(work, choices.recipe(), hardware)
                self._timings[timed] = fixed + min(set_up, 2.0), epoch, features  # Longer is filling the cache.
        # That a held value gives way to the change is no news; that the change itself was altered is.
        notes = [text for text in choices.notes if any(f"Using {flag(name)} " in text for name in changes)]
        notes += work.warnings() if changes else []
        return Arm(values, changes, *self._timings[timed], sources=digest_of_sources(values), notes=notes)

    def require_same_data(self, work: Work, otherwise: str) -> None:
        found = checksum(lambda: (entry for entry in work.inventory() if entry[0] != TEACHER))
        if self.data not in (None, found):
            raise InputError(otherwise)
        self.data = found


def followers(changes: Values) -> set[str]:
    return {name for option in changes for name in _FOLLOWS.get(option, ())}


def digest_of_sources(values: Values) -> str:
    paths = [Path(values[name]) for name in ("model", "backbone", "weights", "teacher") if values.get(name)]
    files = [path / WEIGHTS if path.is_dir() else path for path in paths if path.is_absolute()]
    return "".join(hashlib.sha256(file.read_bytes()).hexdigest()[:12] for file in files)


def settled(choices: Choices) -> Values:
    return {name: value for name, value in vars(choices.recipe()).items() if value is not None and name != "time"}


def _rehearse(work: Work, recipe: Recipe, hardware: Hardware) -> tuple[float, float, float]:
    """Take a few real steps on a few images. Returns the seconds of a run's fixed part, an epoch and the features."""
    an_image = work.seconds_to_score_an_image()
    started = time.monotonic()
    task = work.task(replace(recipe, fit_head=False, compile=False), None, at_most=recipe.batch_size)
    passes, features = time.monotonic() - started, 0.0
    if recipe.cache_features:
        passes, features = 0.0, passes * work.image_count / task.image_count
    trainer = Trainer(task, replace(recipe, validate_every=0), hardware)

    def step_seconds(done: float) -> float:
        ends = deque([time.monotonic()], maxlen=2)  # The first step at a size is slow.
        for _ in trainer.steps([(done, done + 0.01)] * 2, validate=float):
            trainer.history.looks_healthy()  # Waits for the device.
            ends.append(time.monotonic())
        return ends[1] - ends[0]

    step, costs = step_seconds(0.9), progressive_costs(recipe.size, recipe.start_size)
    if costs[0] < 1:
        step += (step_seconds(0) - step) * (1 - fmean(costs)) / (1 - costs[0])
    if recipe.fit_head:  # A forward pass, a third of a step, over some of the images.
        passes += step / 3 * min(work.image_count, HEAD_FIT_IMAGES) / recipe.batch_size
    scoring = an_image * work.validation_count
    on_the_way = scoring / recipe.validate_every if recipe.validate_every else 0
    return passes + scoring, step * work.image_count / recipe.batch_size + on_the_way, features


def _key(values: Values) -> str:
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=6).hexdigest()
