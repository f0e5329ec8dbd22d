"""What happened in each epoch."""

import csv
import math
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ..formats import VERSION
from .guards import DivergenceWatch

_STEPS_BETWEEN_READS = 10  # Reading a loss makes the host wait for the device.


class History:
    def __init__(self, lr: float) -> None:
        self.rows: list[dict[str, Any]] = []
        self.watch = DivergenceWatch(lr)
        self.started = time.monotonic()
        self._unread: list[Tensor] = []
        self._losses: list[float] = []

    @property
    def summary(self) -> str:
        return f"loss {fmean(self.watch.recent):.3f}" if self.watch.recent else ""

    def record(self, loss: Tensor) -> None:
        self._unread.append(loss)
        if len(self._unread) == _STEPS_BETWEEN_READS:
            self._read()

    def end_epoch(self, epoch: float, lr: float, val_top1: float | None) -> None:
        self._read()
        finite = [loss for loss in self._losses if math.isfinite(loss)]
        self.rows.append(
            {
                "epoch": round(epoch, 3),
                "step": self.watch.steps,
                "lr": lr,
                "loss": fmean(finite) if finite else math.nan,
                "val_top1": val_top1,
                "skipped_steps": len(self._losses) - len(finite),
                "seconds": round(time.monotonic() - self.started, 2),
                "format_version": VERSION,
            }
        )
        self._losses = []

    def write(self, path: Path) -> None:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(self.rows[0]))
            writer.writeheader()
            writer.writerows(self.rows)

    def _read(self) -> None:
        losses = torch.stack(self._unread).tolist() if self._unread else []
        self._unread = []
        self._losses += losses
        for loss in losses:
            self.watch.record(loss)
