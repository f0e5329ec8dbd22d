"""The state of an unfinished run: one safetensors file, replaced only by a whole and healthy one."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from ..console import note
from ..errors import InputError
from ..formats import VERSION, check_version
from ..runs.config import tensor_checksum
from ..runs.folder import CHECKPOINT, reading, replacing

_MIN_INTERVAL = 20.0
_INTERVAL_IN_SAVES = 100  # So that saving takes about 1% of the run.


@dataclass(frozen=True)
class State:
    tensors: dict[str, Tensor]
    facts: dict[str, Any]

    def under(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): value for name, value in self.tensors.items() if name.startswith(prefix)}


class Checkpoints:
    """`state` gives None while training looks unhealthy."""

    def __init__(self, folder: Path, every: float | None, state: Callable[[], State | None]) -> None:
        self.path, self.every, self.state = folder / CHECKPOINT, every, state
        self.due = time.monotonic() + (every or _MIN_INTERVAL)
        self.has_failed = False

    def save_if_due(self) -> None:
        if time.monotonic() >= self.due:
            self.save()

    def save(self) -> None:
        started = time.monotonic()
        if not (state := self.state()):
            return  # It stays due.
        try:
            _write(self.path, state)
            self.has_failed = False
        except OSError as error:  # Stopping would lose more than going on can.
            if not self.has_failed:
                note(f"Could not write {self.path} ({error.strerror}). Any earlier checkpoint is intact.")
            self.has_failed = True
        now = time.monotonic()
        self.due = now + (self.every or max(_MIN_INTERVAL, _INTERVAL_IN_SAVES * (now - started)))


def read_checkpoint(folder: Path) -> State | None:
    path = folder / CHECKPOINT
    if not path.exists():
        return None
    advice = "Restore it from a copy, or delete it to train this run from its first step."
    with reading(path, advice), safe_open(path, "pt") as file:
        header = file.metadata()
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        check_version(int(header["format_version"]), str(path))
        if header["checksum"] != tensor_checksum(tensors, header["facts"]):
            raise InputError(f"{path} is damaged: its checksum is wrong. {advice}")
        return State(tensors, json.loads(header["facts"]))


def _write(path: Path, state: State) -> None:
    # Copies, since safetensors takes neither channels-last tensors nor shared ones.
    plain = {"copy": True, "memory_format": torch.contiguous_format}
    tensors = {name: tensor.detach().to("cpu", **plain) for name, tensor in state.tensors.items()}  # type: ignore[call-overload]
    if all(tensor.sum().isfinite() for tensor in tensors.values()):
        facts = json.dumps(state.facts)
        header = {"format_version": str(VERSION), "facts": facts, "checksum": tensor_checksum(tensors, facts)}
        with replacing(path) as partial:
            partial.write_bytes(save(tensors, header))
