"""Scores, in percent, and the calibration of probabilities."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

_Z_95 = 1.959964
_TEMPERATURES = (0.05, 20.0)
_LOGITS_AT_ONCE = 250_000


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits.astype(float) - logits.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)


def by_parts(function: Callable[[np.ndarray], np.ndarray], logits: np.ndarray) -> np.ndarray:
    """`function` of each row, without its large intermediate arrays for all rows at once."""
    return np.concatenate([function(part) for part in np.array_split(logits, 1 + logits.size // _LOGITS_AT_ONCE)])


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """The 95% interval of an accuracy measured on `total` images."""
    centre = right + _Z_95**2 / 2
    half = _Z_95 * math.sqrt(right * (total - right) / total + _Z_95**2 / 4)
    return max(0.0, 100 * (centre - half) / (total + _Z_95**2)), min(100.0, 100 * (centre + half) / (total + _Z_95**2))


def scores(logits: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    right = logits.argmax(1) == labels
    sizes = np.bincount(labels)
    low, high = wilson_interval(int(right.sum()), len(labels))
    result = {
        "top1": 100 * float(right.mean()),
        "top1_low": low,
        "top1_high": high,
        "balanced_accuracy": 100 * float((np.bincount(labels, right)[sizes > 0] / sizes[sizes > 0]).mean()),
        "images": len(labels),
    }
    if logits.shape[1] > 5:
        best_five = by_parts(lambda part: np.argpartition(-part, 5, axis=1)[:, :5].copy(), logits)
        result["top5"] = 100 * float((right | (best_five == labels[:, None]).any(1)).mean())
    return result


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The divisor of the logits that makes the labels most likely. It changes no prediction.

    Each label is trusted (N + 1) / (N + 2), as in Platt scaling: a few right answers do not prove certainty.
    """
    doubt = 1 / (len(labels) + 2)
    true = logits[np.arange(len(labels)), labels].astype(float)
    others = (logits.sum(1, dtype=float) - true) / (logits.shape[1] - 1)
    target = ((1 - doubt) * true + doubt * others).mean()
    # At the optimum the expected logit equals the target's, and it falls as the temperature rises.
    low, high = _TEMPERATURES
    for _ in range(14):
        middle = math.sqrt(low * high)
        too_sure = _expected_logit(logits, middle) > target
        low, high = (middle, high) if too_sure else (low, middle)
    return math.sqrt(low * high)


def _expected_logit(logits: np.ndarray, temperature: float) -> float:
    return by_parts(lambda part: (softmax(part / temperature) * part).sum(1), logits).mean()
