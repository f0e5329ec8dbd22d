"""The report of a classification run: its mistakes, its confusion matrix and a training batch."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from ...data.dataset import Dataset
from ...data.index import Index
from ...inference.run import Run
from ...report.pictures import as_pixels, embed, with_heat
from ...report.run import Report
from .cam import activation_maps
from .outputs import by_parts, softmax

SECONDS_FOR_MAPS = 1.0
_MISTAKES_SHOWN, BATCH_SHOWN = 12, 16
MAX_CLASSES_IN_A_GRID = 20
_MAX_SQUARES_A_SIDE = 200
_RIGHT_COLOR, _WRONG_COLOR = (47, 111, 222), (226, 92, 32)


def write_classification_report(
    report: Report, run: Run, index: Index, data: Dataset, logits: np.ndarray, batch: tuple[Tensor, Tensor]
) -> None:
    """`logits` are those of `data.val`, not yet calibrated. `batch` is a training step's images and targets."""
    labels, predicted = data.val.labels(data.classes), logits.argmax(1)
    chances = by_parts(
        lambda part, wanted: np.take_along_axis(softmax(part / run.metadata.temperature), wanted, 1).round(6),
        logits,
        np.stack([predicted, labels], axis=1),
    )

    def row(at: int) -> dict[str, Any]:
        sample, (top, own) = data.val.samples[at], chances[at].tolist()
        return {
            "path": index.relative(sample),
            "label": sample.label,
            "predicted": data.classes[predicted[at]],
            "correct": int(labels[at] == predicted[at]),
            "probability": top,
            "label_probability": own,
        }

    # Probabilities near 1 round to equal, so the label's own decides among them.
    wrong = np.flatnonzero(labels != predicted)
    worst = wrong[np.lexsort((chances[wrong, 1], -chances[wrong, 0]))[:_MISTAKES_SHOWN]].tolist()
    confusion = Confusion(labels, predicted, len(data.classes))
    per_class = [{"name": name, **confusion.scores(number)} for number, name in enumerate(data.classes)]
    figures = {
        "macro_f1": fmean(scores["f1"] for scores in per_class if scores["f1"] is not None),
        "per_class": per_class,
        "confusion": [[*cell, count] for cell, count in sorted(confusion.cells.items())],
        "mistakes": list(map(row, worst)),
    }
    report.write(
        map(row, range(len(labels))),
        [Path(__file__).with_name("classification.html")],
        figures,
        network=run.spec.name,
        classes=data.classes,
        train_images=len(data.train),
        mistake_count=len(wrong),
        matrix=confusion,
        weakest_first=np.argsort(np.array([scores["f1"] for scores in per_class], dtype=float), kind="stable").tolist(),
        overview=embed(confusion.overview()) if len(data.classes) > MAX_CLASSES_IN_A_GRID else None,
        pictures=_mistake_pictures(run, [data.val.store.image(data.val.rows[at]) for at in worst], predicted[worst]),
        batch=_batch_pictures(*batch, data.classes, report.recipe.label_smoothing),
    )


def _mistake_pictures(run: Run, views: list[np.ndarray], predicted: np.ndarray) -> list[dict[str, Any]]:
    maps = activation_maps(run.model, run.spec, views, predicted.tolist(), SECONDS_FOR_MAPS)
    pictures: list[dict[str, Any]] = [{"plain": embed(view), "map": None, "was_tried": False} for view in views]
    for picture, view, heat in zip(pictures, views, maps, strict=False):
        picture |= {"map": None if heat is None else embed(with_heat(view, heat)), "was_tried": True}
    return pictures


def _batch_pictures(images: Tensor, targets: Tensor, classes: list[str], smoothing: float) -> list[dict[str, Any]]:
    """Each picture with the one or two classes that it was mixed from, and their shares before smoothing."""
    floor = smoothing / (len(classes) - 1)
    targets = targets.unflatten(1, (-1, len(classes))).sum(1)  # An auxiliary head has targets of its own.
    shares = (targets[:BATCH_SHOWN].float().cpu().numpy() - floor) / ((1 - smoothing - floor) or 1)
    return [
        {
            "plain": embed(pixels),
            "labels": [
                (classes[number], float(row[number])) for number in np.argsort(-row)[:2] if row[number] >= 0.005
            ],
        }
        for pixels, row in zip(as_pixels(images[:BATCH_SHOWN]), shares, strict=True)
    ]


@dataclass(frozen=True)
class Grid:
    """The matrix among a few classes. A row's `elsewhere` counts its predictions of all other classes."""

    classes: list[int]
    counts: list[list[int]]
    elsewhere: list[int]


class Confusion:
    def __init__(self, labels: np.ndarray, predicted: np.ndarray, class_count: int) -> None:
        self.class_count = class_count
        self.cells = Counter(zip(labels.tolist(), predicted.tolist(), strict=True))
        self.images = np.bincount(labels, minlength=class_count).tolist()
        self.predictions = np.bincount(predicted, minlength=class_count).tolist()
        # (label, predicted, count), the commonest first.
        self.confusions = sorted(
            ((label, guess, count) for (label, guess), count in self.cells.items() if label != guess),
            key=lambda cell: (-cell[2], cell),
        )

    def scores(self, number: int) -> dict[str, Any]:
        """In percent; None where there is nothing to divide by."""
        right, images, predictions = self.cells[number, number], self.images[number], self.predictions[number]
        return {
            "images": images,
            "precision": 100 * right / predictions if predictions else None,
            "recall": 100 * right / images if images else None,
            "f1": 200 * right / (images + predictions) if images + predictions else None,
        }

    def confusions_by_label(self) -> list[list[tuple[int, int]]]:
        rows: list[list[tuple[int, int]]] = [[] for _ in range(self.class_count)]
        for label, guess, count in self.confusions:
            rows[label].append((guess, count))
        return rows

    def grid(self) -> Grid:
        """Of all classes if they fit, or else of those in the commonest mix-ups, each beside its partner."""
        classes = list(range(self.class_count))
        if self.class_count > MAX_CLASSES_IN_A_GRID:
            classes = list(dict.fromkeys(number for cell in self.confusions for number in cell[:2]))
            classes = classes[:MAX_CLASSES_IN_A_GRID]
        counts = [[self.cells[label, guess] for guess in classes] for label in classes]
        elsewhere = [self.images[label] - sum(row) for label, row in zip(classes, counts, strict=True)]
        return Grid(classes, counts, elsewhere)

    @property
    def classes_a_square(self) -> int:
        return math.ceil(self.class_count / _MAX_SQUARES_A_SIDE)

    def overview(self) -> np.ndarray:
        """The whole matrix as RGBA bytes. Neighbouring classes share a square when there are many."""
        side = math.ceil(self.class_count / self.classes_a_square)
        right, wrong = np.zeros((2, side, side))
        for (label, guess), count in self.cells.items():
            squares = right if label == guess else wrong
            squares[label // self.classes_a_square, guess // self.classes_a_square] += count
        # Mistakes get a scale of their own, or the diagonal would outshine them all.
        right, wrong = right / max(1, right.max()), wrong / max(1, wrong.max())
        strength = np.maximum(right, wrong)
        colors = np.where((wrong > right)[..., None], _WRONG_COLOR, _RIGHT_COLOR)
        return np.dstack([colors, np.where(strength > 0, 70 + 185 * strength, 0)]).astype(np.uint8)
