"""Outputs that have a place in the image, and can be drawn on it."""

import colorsys
from abc import abstractmethod
from typing import Any

import numpy as np
from PIL import Image

from ...data.decode import decode, upright_size
from ...data.preprocess import Source
from ...inference.outputs import Outputs, PredictOptions

_GOLDEN_ANGLE = 0.381966  # In turns.
_MIN_DRAWN_SIDE = 1200  # A larger photo is decoded smaller, to be drawn on.


class DenseOutputs(Outputs):
    """An *answer* is boxes or a mask in the pixels of the upright image."""

    draws, labels_fit_split_file = True, False

    @abstractmethod
    def answer(self, output: np.ndarray, shape: tuple[int, int], min_score: float | None = None) -> np.ndarray: ...

    @abstractmethod
    def truth(self, sample: Any) -> np.ndarray:
        """The labels, in the form of an answer."""

    @abstractmethod
    def image_scores(self, result: Any) -> dict[str, Any]:
        """How one image went, with its `errors` as a number to rank by."""

    @abstractmethod
    def as_json(self, answer: np.ndarray) -> dict[str, Any]: ...

    @abstractmethod
    def draw(self, image: Image.Image, answer: np.ndarray, shape: tuple[int, int]) -> Image.Image:
        """`image` may be a smaller copy of the one of `shape` that the answer is for."""

    def predict(self, output: np.ndarray, source: Source, options: PredictOptions) -> dict[str, Any]:
        shape = (isinstance(source, str) and upright_size(source)) or decode(source).shape
        answer = self.answer(output, shape, options.min_score)
        prediction = {"width": shape[1], "height": shape[0]} | self.as_json(answer)
        if options.save:
            image = decode(source, at_least=_MIN_DRAWN_SIDE, levels=self.metadata.preprocess.levels).image
            prediction["picture"] = options.save(self.draw(image, answer, shape), source, ".jpg")
        return prediction

    def from_batch(self, labels: np.ndarray) -> np.ndarray:
        """One image's labels in a training step, in the form of an answer."""
        return labels.astype(np.uint8)

    def colour(self, number: int) -> tuple[int, ...]:
        """Hues a golden angle apart stay distinct however many there are."""
        rgb = colorsys.hsv_to_rgb((0.08 + number * _GOLDEN_ANGLE) % 1, 0.85, (1, 0.8)[number // 5 % 2])
        return tuple(round(255 * part) for part in rgb)
