"""A classifier's logits: its answers, its scores in percent, and the calibration of its probabilities."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...data.index import Sample
from ...data.preprocess import Source
from ...inference.outputs import Outputs, PredictOptions

_Z_95 = 1.959964
_TEMPERATURES = (0.05, 20.0)
_LOGITS_AT_ONCE = 30_000  # So that they stay in the CPU's cache.


class Labels(Outputs):
    model_noun, answer_key = "classifier", "label"
    metric, metric_title = "top1", "Top-1 accuracy"
    onnx_output = "logits", "one for each of its classes; their softmax is calibrated"

    def predict(self, output: np.ndarray, source: Source, options: PredictOptions) -> dict[str, Any]:
        chances = softmax(output[None])[0]
        best = {"label": self.classes[chances.argmax()], "probability": float(chances.max())}
        if options.probabilities:
            best["probabilities"] = dict(zip(self.classes, chances.tolist(), strict=True))
        return best

    def compare(self, output: np.ndarray, sample: Sample) -> tuple[int, int]:
        """The label's rank among the answers, and the label: all the logits would fill the memory."""
        label = self.numbers[sample.label]
        return int(label_ranks(output[None], np.array([label]))[0]), label

    def scores(self, results: Sequence[tuple[int, int]]) -> dict[str, Any]:
        ranks, labels = np.array(results).T
        return scores_from_ranks(ranks, labels, len(self.classes))

    @classmethod
    def describe_scores(cls, scores: Mapping[str, Any]) -> str:
        line = "{top1:.2f}% top-1 on {images:,} images (95% interval {top1_low:.1f} to {top1_high:.1f})"
        line += ", balanced accuracy {balanced_accuracy:.2f}%" + ", top-5 {top5:.2f}%" * ("top5" in scores)
        return line.format_map(scores)

    @classmethod
    def describe_prediction(cls, prediction: Mapping[str, Any]) -> list[list[str]]:
        return [[prediction["label"], f"{prediction['probability']:.3f}"]]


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


def label_ranks(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How many classes come before each label. The first wins a tie, and logits that are not finite put it last."""
    own, classes = logits[np.arange(len(labels)), labels][:, None], np.arange(logits.shape[1])
    is_before = (logits > own) | ((logits == own) & (classes < labels[:, None]))
    return np.where(np.isfinite(logits).all(1), is_before.sum(1), classes[-1])


def scores(logits: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    return scores_from_ranks(by_parts(label_ranks, logits, labels), labels, logits.shape[1])


def scores_from_ranks(ranks: np.ndarray, labels: np.ndarray, class_count: int) -> dict[str, Any]:
    right = ranks == 0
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
        result["top5"] = 100 * float((ranks < 5).mean())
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
