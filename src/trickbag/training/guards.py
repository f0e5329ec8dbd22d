"""Keep one bad batch from spoiling a run, and stop a run that has gone bad."""

import math
from collections import deque
from collections.abc import Iterable

import torch
from torch import nn

from ..errors import TrainingDiverged
from ..models.structure import batch_norms
from .task import EAGER_STEPS

_WINDOW = 20
_HEALTHY_STEPS = 3
_BLOW_UP = 100


class BatchNormGuard:
    """Looks after the running statistics of the batch norms that are being trained."""

    def __init__(self, model: nn.Module, fresh: bool) -> None:
        norms = [norm for norm in batch_norms(model) if norm.training]
        self.momenta = {norm: norm.momentum for norm in norms if norm.momentum} if fresh else {}
        self.buffers = [buffer for norm in norms for buffer in norm.buffers(False) if buffer.is_floating_point()]
        self.kept = torch.cat(self.buffers) if self.buffers else torch.zeros(0)

    def forget_initial_values(self, step: int) -> None:
        """Average the first batches evenly, or a short run would end with much of its initial 0 and 1."""
        for norm, momentum in self.momenta.items():
            norm.momentum = max(momentum, 1 / (step + 1)) if step < EAGER_STEPS else momentum

    def undo_if_not_finite(self) -> None:
        """Decided on the device, so that the host need not wait for it."""
        if self.buffers:
            now = torch.cat(self.buffers)
            self.kept = torch.where(now.isfinite().all(), now, self.kept)
            self.undo()

    def undo(self) -> None:
        if self.buffers:
            torch._foreach_copy_(self.buffers, self.kept.split([len(buffer) for buffer in self.buffers]))


class DivergenceMonitor:
    def __init__(self, lr: float) -> None:
        self.lr = lr
        self.first: float | None = None
        self.recent: deque[float] = deque(maxlen=_WINDOW)
        self.steps = 0

    def record(self, loss: float) -> None:
        self.steps += 1
        self.recent.append(loss)
        if self.first is None and math.isfinite(loss):
            self.first = loss
        if len(self.recent) == _WINDOW:
            self.check()

    def check(self) -> None:
        bad = _too_high(self.recent, self.first)
        if len(bad) > len(self.recent) / 2:
            raise diverged(f"by step {self.steps:,} the loss was {bad[-1]:.3g}", self.lr)

    def accepts(self, unrecorded: list[float]) -> bool:
        """Stricter than `check`: whether the last few losses were all usable."""
        losses = [*self.recent, *unrecorded]
        return not _too_high(losses[-_HEALTHY_STEPS:], self.first or next(iter(losses), None))


def _too_high(losses: Iterable[float], first: float | None) -> list[float]:
    return [loss for loss in losses if not loss < _BLOW_UP * max(1, first or 0)]


def diverged(symptom: str, lr: float) -> TrainingDiverged:
    return TrainingDiverged(f"Training diverged: {symptom}. No model was saved. Try a --lr below {lr:g}.")
