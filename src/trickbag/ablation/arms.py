"""From changes of the base to whole recipes."""

import hashlib
import json
import time
from dataclasses import dataclass, field
from pathlib import Path

from ..console import quiet
from ..errors import InputError, explaining_lack_of_memory
from ..hardware import find_hardware
from ..recipe import TRICKS, Request
from ..recipe.options import PATHS, parse_options, spell
from ..runs.folder import weights_digest
from ..training.setup import DatasetCache, set_up
from .ladders import Values
from .timing import FREE_OPTIONS, Timing, estimate_time

_MAX_SET_UP = 2.0  # Longer is filling the cache, which happens once.
_SPEED_ONLY = [trick.option for trick in TRICKS.values() if trick.speed_only]
_OF_A_NETWORK = ("lr", "head_lr", "accumulate", "whiten", "zero_gamma", "small_stem", "freeze", "fit_head")
# What has no meaning apart from another option is chosen anew when that one changes, unless the user set it.
_FOLLOWS = {
    "model": (*_OF_A_NETWORK, "output_stride", "pretrained", "depth"),
    "backbone": (*_OF_A_NETWORK, "output_stride", "pretrained", "depth"),
    "depth": ("lr", "freeze", "fit_head"),
    "pretrained": (*_OF_A_NETWORK, "output_stride", "init"),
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
        return tuple(
            map(self.values.get, ("model", "weights", "depth", "freeze", "size", "resize", "flip", "precision"))
        )

    @property
    def seconds(self) -> float:
        return self.fixed_seconds + self.epoch_seconds * self.values["epochs"]


class ArmFactory:
    """Makes arms around one base. The `user`'s own options are never chosen anew."""

    def __init__(self, datasets: DatasetCache, user: Request, base: Values, data_checksum: int) -> None:
        self.datasets, self.user, self.base, self.data_checksum = datasets, user, base, data_checksum
        self._arms: dict[str, Arm] = {}
        self._timings: dict[str, Timing] = {}

    def rebase(self, changes: Values) -> None:
        self.base = self.arm(changes).values
        self._arms.clear()

    def arm(self, changes: Values) -> Arm:
        """Raises InputError if the changes cannot apply."""
        changes = {
            name: value for name, value in changes.items() if value != self.base.get(name) or name in followers(changes)
        }
        if (asked := _key(changes)) not in self._arms:
            released = ({*_SPEED_ONLY, *followers(changes)} - self.user.given.keys()) | changes.keys()
            if "teacher" in changes and changes["teacher"] is None:
                released.add("temperature")
            held = {name: value for name, value in self.base.items() if name not in released}
            self._arms[asked] = self._make(Request("", self.user.preset, held, parse_options(changes)), changes)
        return self._arms[asked]

    def _make(self, request: Request, changes: Values) -> Arm:
        hardware = find_hardware(request.given["device"])
        with hardware.tuned(), explaining_lack_of_memory(), quiet():
            started = time.monotonic()
            task = set_up(request, self.datasets, hardware)
            set_up_seconds = min(time.monotonic() - started, _MAX_SET_UP)
            if self.datasets.checksum(task.setup) != self.data_checksum:
                raise InputError("it would move the validation split, which all arms share.")
            values = task.recipe.settings()
            if "pretrained" not in changes and values["pretrained"] != self.base["pretrained"]:
                raise InputError(
                    "only one of the networks has pretrained weights. Add --no-pretrained to compare them from scratch."
                )
            timed = _key({name: value for name, value in values.items() if name not in FREE_OPTIONS})
            if timed not in self._timings:
                self._timings[timed] = estimate_time(task, set_up_seconds)
        notes = [
            f"Using {spell(name, values[name])} in place of {asked:g}, which does not fit this run."
            for name, asked in changes.items()
            if isinstance(asked, int | float) and values.get(name, asked) != asked
        ]
        notes += task.setup.warnings() if changes else []
        # As settled, a path is absolute: the best recipe may be made of these by a later command.
        changes = {name: values.get(name) for name in changes}
        return Arm(values, changes, *self._timings[timed], sources=digest_of_sources(values), notes=notes)


def followers(changes: Values) -> set[str]:
    return {name for option in changes for name in _FOLLOWS.get(option, ())}


def digest_of_sources(values: Values) -> str:
    paths = [Path(values[name]) for name in PATHS if values.get(name)]
    return "".join(weights_digest(path).hex()[:12] for path in paths if path.is_absolute())


def _key(values: Values) -> str:
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=6).hexdigest()
