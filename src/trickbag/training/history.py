"""What happened in each epoch."""

import math
import time
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ..formats import VERSION
from .guards import DivergenceMonitor

_STEPS_BETWEEN_READS = 10  # Reading a loss makes the host wait for the device.
_MAX_CURVE_POINTS = 200


class History:
    def __init__(self, lr: float) -> None:
        self.rows: list[dict[str, Any]] = []
        self.monitor = DivergenceMonitor(lr)
        self.started = time.monotonic()
        self._unread: list[tuple[Tensor, float]] = []
        self._losses: list[float] = []  # Of the present epoch.
        self._bins: list[list[float]] = []  # Each has its steps, and their losses and rates added up.
        self._bin_steps = 1

    @property
    def summary(self) -> str:
        return f"loss {fmean(self.monitor.recent):.3f}" if self.monitor.recent else ""

    def record(self, loss: Tensor, lr: float) -> None:
        self._unread.append((loss, lr))
        if len(self._unread) == _STEPS_BETWEEN_READS:
            self._read()

    def end_epoch(self, epoch: float, lr: float, score: float | None) -> None:
        self._read()
        finite = [loss for loss in self._losses if math.isfinite(loss)]
        self.rows.append(
            {
                "epoch": round(epoch, 3),
                "step": self.monitor.steps,
                "lr": lr,
                "loss": fmean(finite) if finite else math.nan,
                "score": score,
                "skipped_steps": len(self._losses) - len(finite),
                "seconds": round(time.monotonic() - self.started, 2),
                "format_version": VERSION,
            }
        )
        self._losses = []

    def looks_healthy(self) -> bool:
        return self.monitor.accepts([loss.item() for loss, _ in self._unread])

    def table(self, score_name: str, last_score: float) -> list[dict[str, Any]]:
        rows = [*self.rows[:-1], self.rows[-1] | {"score": last_score}]
        return [{score_name if key == "score" else key: value for key, value in row.items()} for row in rows]

    def curve(self) -> list[list[float]]:
        """[epoch, mean loss, mean rate] for even bins of the run: finer than the rows of a short one."""
        total, done, points = sum(steps for steps, _, _ in self._bins), 0.0, []
        for steps, losses, rates in self._bins:
            done += steps
            points.append([self.rows[-1]["epoch"] * done / total, losses / steps, rates / steps])
        return points

    def state(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "seconds": time.monotonic() - self.started,
            "unread": [(loss.item(), lr) for loss, lr in self._unread],
            "losses": self._losses,
            "stretches": (self._bins, self._bin_steps),
            "watch": (self.monitor.steps, self.monitor.first, list(self.monitor.recent)),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.rows, self._losses = state["rows"], state["losses"]
        self.started -= state["seconds"]
        self._bins, self._bin_steps = state["stretches"]
        self.monitor.steps, self.monitor.first, recent = state["watch"]
        self.monitor.recent.extend(recent)
        for loss, lr in state["unread"]:
            self._add(loss, lr)

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        losses = torch.stack([loss for loss, _ in unread]).tolist() if unread else []
        for loss, (_, lr) in zip(losses, unread, strict=True):
            self._add(loss, lr)

    def _add(self, loss: float, lr: float) -> None:
        self._losses.append(loss)
        self.monitor.record(loss)
        if not math.isfinite(loss):
            return
        bins = self._bins
        if not bins or bins[-1][0] == self._bin_steps:
            if len(bins) == _MAX_CURVE_POINTS:
                bins[:] = map(_joined, bins[::2], bins[1::2])
                self._bin_steps *= 2
            bins.append([0, 0.0, 0.0])
        bins[-1] = _joined(bins[-1], [1, loss, lr])


def _joined(first: list[float], second: list[float]) -> list[float]:
    return [a + b for a, b in zip(first, second, strict=True)]
