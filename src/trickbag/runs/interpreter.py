"""What a detector's or a segmenter's output means: in an image's own pixels, against its labels, and drawn."""

import colorsys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from .metadata import Metadata

_MAX_BLOCKS = 20
_GOLDEN_TURN = 0.381966


class Interpreter(ABC):
    """An *answer* is boxes or a mask in the upright image. A *finding* is all that scoring needs of one image."""

    metric: str

    def __init__(self, metadata: Metadata) -> None:
        self.metadata, self.classes = metadata, metadata.classes
        self.numbers = {name: number for number, name in enumerate(metadata.classes)}

    @abstractmethod
    def answer(self, output: np.ndarray, shape: tuple[int, int]) -> np.ndarray: ...

    @abstractmethod
    def truth(self, sample: Any) -> np.ndarray:
        """The labels, in the form of an answer."""

    @abstractmethod
    def finding(self, output: np.ndarray, sample: Any) -> Any: ...

    @abstractmethod
    def scores(self, findings: Sequence[Any]) -> dict[str, Any]:
        """In percent, with `per_class` by name."""

    @abstractmethod
    def tally(self, finding: Any) -> dict[str, Any]:
        """How one image went, with its `errors` as a number to rank by."""

    @abstractmethod
    def describe(self, answer: np.ndarray) -> dict[str, Any]:
        """For `predict`."""

    @abstractmethod
    def draw(self, image: Image.Image, answer: np.ndarray, shape: tuple[int, int]) -> Image.Image:
        """`image` may be a smaller copy of the one of `shape` that the answer is for."""

    def confident(self, answer: np.ndarray, least_score: float) -> np.ndarray:
        return answer

    def from_batch(self, labels: np.ndarray) -> np.ndarray:
        """One image's labels in a training step, in the form of an answer."""
        return labels.astype(np.uint8)

    def pseudo_values(self, findings: Sequence[Any]) -> list[float]:
        """Jackknife values of fixed blocks of images, which vary as the score would. Centred on the score."""
        whole, blocks = self.scores(findings)[self.metric], min(_MAX_BLOCKS, len(findings))
        if blocks < 2:
            return [whole]
        block_of = np.arange(len(findings)) * blocks // len(findings)
        others = ([findings[at] for at in np.flatnonzero(block_of != block).tolist()] for block in range(blocks))
        without = np.array([self.scores(rest)[self.metric] for rest in others])
        return (whole + (blocks - 1) * (without.mean() - without)).tolist()

    def colour(self, number: int) -> tuple[int, ...]:
        """Hues a golden angle apart stay distinct however many there are."""
        rgb = colorsys.hsv_to_rgb((0.08 + number * _GOLDEN_TURN) % 1, 0.85, (1, 0.8)[number // 5 % 2])
        return tuple(round(255 * part) for part in rgb)
