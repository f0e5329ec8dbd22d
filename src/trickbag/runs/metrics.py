"""Scores, in percent, and the calibration of probabilities."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

_Z_95 = 1.959964
_TEMPERATURES = (0.05, 20.0)
_LOGITS_AT_ONCE = 30_000  # So that they stay in the CPU's cache.


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits.astype(float) - logits.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)


def by_parts(function: Callable[..., np.ndarray], logits: np.ndarray, *beside: np.ndarray) -> np.ndarray:
    """`function` of the arrays' rows, without its large intermediate arrays for all rows at once."""
    count = 1 + logits.size // _LOGITS_AT_ONCE
    return np.concatenate(list(map(function, *(np.array_split(rows, count) for rows in (logits, *beside)))))


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """The 95% interval of an accuracy measured on `total` images."""
    centre = right + _Z_95**2 / 2
    half = _Z_95 * math.sqrt(right * (total - right) / total + _Z_95**2 / 4)
    return max(0.0, 100 * (centre - half) / (total + _Z_95**2)), min(100.0, 100 * (centre + half) / (total + _Z_95**2))


def label_places(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How many classes come before each label. The first wins a tie, and logits that are not finite put it last."""
    own, classes = logits[np.arange(len(labels)), labels][:, None], np.arange(logits.shape[1])
    is_before = (logits > own) | ((logits == own) & (classes < labels[:, None]))
    return np.where(np.isfinite(logits).all(1), is_before.sum(1), classes[-1])


def scores(logits: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    return scores_from_places(by_parts(label_places, logits, labels), labels, logits.shape[1])


def scores_from_places(places: np.ndarray, labels: np.ndarray, class_count: int) -> dict[str, Any]:
    right = places == 0
    sizes = np.bincount(labels)
    low, high = wilson_interval(int(right.sum()), len(labels))
    result = {
        "top1": 100 * float(right.mean()),
        "top1_low": low,
        "top1_high": high,
        "balanced_accuracy": 100 * float((np.bincount(labels, right)[sizes > 0] / sizes[sizes > 0]).mean()),
        "images": len(labels),
    }
    if class_count > 5:
        result["top5"] = 100 * float((places < 5).mean())
    return result


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The divisor of the logits that makes the labels most likely. It changes no prediction.

    Each label is trusted (N + 1) / (N + 2), as in Platt scaling: a few right answers do not prove certainty.
    """
    doubt = 1 / (len(labels) + 2)
    true = logits[np.arange(len(labels)), labels].astype(float)
    others = (logits.sum(1, dtype=float) - true) / (logits.shape[1] - 1)
    tops = logits.max(1, keepdims=True)  # Measured from these, float32 is exact enough.
    target = ((1 - doubt) * true + doubt * others - tops[:, 0]).mean()

    def expected_logits(temperature: float, part: np.ndarray, top: np.ndarray) -> np.ndarray:
        shifted = part - top
        weights = np.exp(shifted / temperature)
        return np.einsum("ij,ij->i", weights, shifted) / weights.sum(1)

    # At the optimum the expected logit equals the target's, and it falls as the temperature rises.
    low, high = _TEMPERATURES
    for _ in range(14):
        middle = math.sqrt(low * high)
        too_sure = by_parts(partial(expected_logits, middle), logits, tops).mean(dtype=float) > target
        low, high = (middle, high) if too_sure else (low, middle)
    return math.sqrt(low * high)
