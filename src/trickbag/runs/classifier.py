"""Prediction, the same for a run folder and an exported file. Imports no PyTorch."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..console import progress
from ..data.dataset import report_unreadable
from ..data.decode import Unreadable
from ..data.layouts import find_images
from ..data.preprocess import Source
from ..errors import InputError
from .card import Card, Seen
from .metrics import softmax

CPU_PIXELS_A_BATCH = 800_000  # Small batches stay in the CPU's cache, and are faster for it.


class Classifier(ABC):
    path: Path
    card: Card
    pixels_a_batch = CPU_PIXELS_A_BATCH

    @property
    def classes(self) -> list[str]:
        return self.card.classes

    @property
    @abstractmethod
    def seen(self) -> Seen: ...

    @abstractmethod
    def forward(self, views: np.ndarray) -> np.ndarray:
        """Calibrated (N, K) logits for (N, height, width, 3) bytes."""

    def prepare_for(self, image_count: int) -> None:  # noqa: B027
        """A chance to do work that only a job of this size repays."""

    def logits(self, views: Iterable[np.ndarray], count: int, title: str) -> np.ndarray:
        rows = [np.zeros((0, len(self.classes)), dtype=np.float32)]
        with progress(title) as update:
            for number, batch in enumerate(batched(views, self.card.preprocess.size, self.pixels_a_batch), 1):
                rows.append(self.forward(batch))
                update(number * len(batch) / count)
        return np.concatenate(rows)

    def predict(self, images: Source | Iterable[Source]) -> list[dict[str, Any]]:
        """One {path, label, probability, probabilities} for each path, PIL image or array, in order.

        A folder stands for the images in it, less the unreadable ones, which are named. An unreadable
        image that was asked for by itself is an error, so results always line up with a list of images.
        """
        sources, asked_for = _expand(images)
        self.prepare_for(len(sources))
        paths: list[str | None] = []
        unreadable: list[str] = []

        def views() -> Iterator[np.ndarray]:
            for source, asked, picture in zip(sources, asked_for, self.card.preprocess.read(sources), strict=True):
                if not isinstance(picture, Unreadable):
                    paths.append(source if isinstance(source, str) else None)
                    yield picture.pixels
                elif asked:
                    raise picture
                else:
                    unreadable.append(str(picture))

        logits = self.logits(views(), len(sources), "Predicting")
        if unreadable and not paths:
            raise InputError(f"None of the {len(unreadable):,} images can be read. {unreadable[0]}")
        report_unreadable(unreadable)
        return [
            {
                "path": path,
                "label": self.classes[row.argmax()],
                "probability": float(row.max()),
                "probabilities": dict(zip(self.classes, row.tolist(), strict=True)),
            }
            for path, row in zip(paths, softmax(logits), strict=True)
        ]


def batched(views: Iterable[np.ndarray], size: Sequence[int], pixels: int = CPU_PIXELS_A_BATCH) -> Iterator[np.ndarray]:
    remaining = iter(views)
    while batch := list(islice(remaining, max(1, pixels // (size[0] * size[1])))):
        yield np.stack(batch)


def _expand(images: Source | Iterable[Source]) -> tuple[list[Source], list[bool]]:
    """Each image, and whether it was named itself and not through its folder."""
    is_one = isinstance(images, str | os.PathLike | Image.Image) or getattr(images, "ndim", 4) < 4
    sources: list[Source] = []
    asked_for: list[bool] = []
    given: Any = [images] if is_one else images
    for image in given:
        is_path = isinstance(image, str | os.PathLike)
        found = find_images([image]) if is_path else [image]
        sources += found
        asked_for += [not (is_path and Path(image).is_dir())] * len(found)
    return sources, asked_for
