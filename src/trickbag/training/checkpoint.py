"""The state of an unfinished run: one safetensors file, replaced only by a whole and healthy one."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ..console import note
from ..errors import InputError
from ..formats import VERSION, check_version
from ..recipe import Recipe
from ..recipe.options import parse_options
from ..runs.config import tensor_checksum, write_tensors
from ..runs.folder import CHECKPOINT, reading
from ..runs.request import refuse_changed_recipe_file

_MIN_INTERVAL = 20.0
_INTERVAL_IN_SAVES = 100  # So that saving takes about 1% of the run.


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, Tensor]
    facts: dict[str, Any]  # The rest of the state, as JSON. `Trainer.save` says what it holds.

    def under(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): value for name, value in self.tensors.items() if name.startswith(prefix)}


class Checkpointer:
    """A run's folder and clock. `saved` is the checkpoint that it resumes from, if any."""

    def __init__(
        self, folder: Path, started: float, saved: Checkpoint | None = None, data_checksum: int | None = None
    ) -> None:
        self.folder, self.saved, self.data_checksum = folder, saved, data_checksum
        self.started = started - (saved.facts["seconds"] if saved else 0)
        self.last_save, self._save_seconds, self._has_failed = started, 0.0, False

    def seconds(self) -> float:
        """Of all the commands that made the run, up to their last checkpoints."""
        return round(time.monotonic() - self.started, 2)

    def is_due(self, recipe: Recipe) -> bool:
        interval = recipe.checkpoint_every or max(_MIN_INTERVAL, _INTERVAL_IN_SAVES * self._save_seconds)
        return time.monotonic() >= self.last_save + interval

    def save(self, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
        started, path = time.monotonic(), self.folder / CHECKPOINT
        try:
            _write(path, Checkpoint(tensors, facts | {"seconds": self.seconds(), "data": self.data_checksum}))
            self._has_failed = False
        except OSError as error:  # Stopping would lose more than going on can.
            if not self._has_failed:
                note(f"Could not write {path} ({error.strerror}). Any earlier checkpoint is intact.")
            self._has_failed = True
        self.last_save = time.monotonic()
        self._save_seconds = self.last_save - started


def read_checkpoint(folder: Path) -> Checkpoint | None:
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
        facts = json.loads(header["facts"])
    refuse_changed_recipe_file(folder, parse_options(facts["recipe"]))
    return Checkpoint(tensors, facts)


def _write(path: Path, state: Checkpoint) -> None:
    # Copies, since safetensors takes neither channels-last tensors nor shared ones.
    plain = {"copy": True, "memory_format": torch.contiguous_format}
    tensors = {name: tensor.detach().to("cpu", **plain) for name, tensor in state.tensors.items()}  # type: ignore[call-overload]
    if all(tensor.sum().isfinite() for tensor in tensors.values()):
        facts = json.dumps(state.facts)
        header = {"format_version": str(VERSION), "facts": facts, "checksum": tensor_checksum(tensors, facts)}
        write_tensors(path, tensors, header)
