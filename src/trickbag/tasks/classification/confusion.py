"""The confusion matrix, as its filled cells alone: there are never more of those than images."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_CLASSES_IN_A_GRID = 20
_MAX_SQUARES_A_SIDE = 200
_RIGHT_COLOR, _WRONG_COLOR = (47, 111, 222), (226, 92, 32)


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
        self.mixups = sorted(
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

    def mixups_by_label(self) -> list[list[tuple[int, int]]]:
        rows: list[list[tuple[int, int]]] = [[] for _ in range(self.class_count)]
        for label, guess, count in self.mixups:
            rows[label].append((guess, count))
        return rows

    def grid(self) -> Grid:
        """Of all classes if they fit, or else of those in the commonest mix-ups, each beside its partner."""
        classes = list(range(self.class_count))
        if self.class_count > MAX_CLASSES_IN_A_GRID:
            classes = list(dict.fromkeys(number for cell in self.mixups for number in cell[:2]))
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
