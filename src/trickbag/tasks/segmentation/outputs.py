"""A segmenter's output. An answer has each pixel's place in the list of classes."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from ...data.annotations.legend import IGNORED
from ...data.annotations.pixels import class_map
from ...data.annotations.samples import Masked
from ...data.preprocess import Source
from ...inference.outputs import PredictOptions
from ..dense.outputs import DenseOutputs

_OPACITY = 0.5


class Masks(DenseOutputs):
    model_noun, answer_key = "segmenter", "shares"
    metric, metric_title = "miou", "Mean IoU"
    onnx_output = "logits", "a coarse map for each of its classes; enlarge them bilinearly, and take the greatest"

    def predict(self, output: np.ndarray, source: Source, options: PredictOptions) -> dict[str, Any]:
        prediction = super().predict(output, source, options)
        if options.save:
            prediction["mask"] = options.save(self.as_labelled(prediction["mask"]), source, "_mask.png")
        return prediction

    @classmethod
    def describe_scores(cls, scores: Mapping[str, Any]) -> str:
        return "{miou:.2f}% mIoU and {pixel_accuracy:.2f}% pixel accuracy on {images:,} images".format_map(scores)

    @classmethod
    def describe_prediction(cls, prediction: Mapping[str, Any]) -> list[list[str]]:
        shares = sorted(prediction["shares"].items(), key=lambda pair: -pair[1])
        return [[prediction["mask"], ", ".join(f"{name} {share:.1%}" for name, share in shares if share)]]

    def answer(self, output: np.ndarray, shape: tuple[int, int], min_score: float | None = None) -> np.ndarray:
        """The logits are enlarged and not the mask, so that edges are smooth."""
        top, left, height, width = self.metadata.preprocess.placement(shape) * np.tile(output.shape[1:], 2)
        box = left, top, min(left + width, output.shape[2]), min(top + height, output.shape[1])
        best, mask = np.full(shape, -np.inf, dtype=np.float32), np.zeros(shape, dtype=np.uint8)
        is_enlarged = shape[0] >= height and shape[1] >= width
        # One class at a time: a photo's logits could fill the memory.
        for number in _contenders(output) if is_enlarged else range(len(output)):
            logits = np.asarray(Image.fromarray(output[number]).resize(shape[::-1], Image.Resampling.BILINEAR, box))
            mask[logits > best] = number
            np.maximum(best, logits, out=best)
        return mask

    def truth(self, sample: Masked) -> np.ndarray:
        assert self.metadata.legend
        return class_map(sample, self.metadata.legend, self.classes)

    def compare(self, output: np.ndarray, sample: Masked) -> np.ndarray:
        """For each class, the pixels that are right, true and predicted; at the size of the true mask."""
        true = self.truth(sample)
        pairs = true.astype(np.uint16) * 256 + self.answer(output, (true.shape[0], true.shape[1]))
        count = len(self.classes)  # Ignored pixels lie in a later row.
        matrix = np.bincount(pairs.ravel(), minlength=256**2).reshape(256, 256)[:count, :count]
        return np.stack([matrix.diagonal(), matrix.sum(1), matrix.sum(0)])

    def scores(self, results: Sequence[np.ndarray]) -> dict[str, Any]:
        right, true, predicted = np.sum(results, axis=0).tolist()
        per_class = {
            name: {
                "iou": _percent(right[at], true[at] + predicted[at] - right[at]),
                "precision": _percent(right[at], predicted[at]),
                "recall": _percent(right[at], true[at]),
                "pixels": true[at],
            }
            for at, name in enumerate(self.classes)
        }
        # A class that is neither present nor predicted has no part in the mean.
        ious = [scores["iou"] for scores in per_class.values() if scores["iou"] is not None]
        return {
            "miou": sum(ious) / max(1, len(ious)),
            "pixel_accuracy": _percent(sum(right), sum(true)) or 0.0,
            "images": len(results),
            "per_class": per_class,
        }

    def image_scores(self, result: np.ndarray) -> dict[str, Any]:
        scores = self.scores([result])
        errors = 100 - scores["pixel_accuracy"] if result.any() else 0
        return {name: round(scores[name], 2) for name in ("miou", "pixel_accuracy")} | {"errors": errors}

    def as_json(self, answer: np.ndarray) -> dict[str, Any]:
        shares = np.bincount(answer.ravel(), minlength=len(self.classes)) / answer.size
        return {"shares": dict(zip(self.classes, shares.tolist(), strict=True)), "mask": answer}

    def draw(self, image: Image.Image, answer: np.ndarray, shape: tuple[int, int]) -> Image.Image:
        mask = Image.fromarray(answer).resize(image.size, Image.Resampling.NEAREST)
        opacity = mask.point(lambda number: 0 if number == IGNORED else round(255 * _OPACITY))
        mask.putpalette([part for number in range(len(self.classes)) for part in self.colour(number)])
        return Image.composite(mask.convert("RGB"), image, opacity)

    def as_labelled(self, answer: np.ndarray) -> Image.Image:
        """A mask with the training masks' own numbers or colours, so that it can be read as they are."""
        assert self.metadata.legend
        values: Any = [self.metadata.legend.value_of(name) for name in self.classes]
        numbers = list(range(len(values))) if self.metadata.legend.is_coloured else values
        mask = Image.fromarray(np.array(numbers, dtype=np.uint8 if max(numbers) < 256 else np.uint16)[answer])
        if max(numbers) < IGNORED or self.metadata.legend.is_coloured:  # Or it would look black.
            palette = np.zeros((256, 3), dtype=np.uint8)
            palette[numbers] = [self.colour(at) for at in range(len(values))]
            mask.putpalette(palette.tobytes())
        return mask

    def colour(self, number: int) -> tuple[int, ...]:
        assert self.metadata.legend
        value = self.metadata.legend.value_of(self.classes[number])
        return ImageColor.getrgb(value) if isinstance(value, str) else super().colour(number)


def _contenders(logits: np.ndarray) -> list[int]:
    """The classes that may be greatest somewhere between four cells, though they may be greatest in none of them."""
    padded = np.pad(logits, ((0, 0), (0, 1), (0, 1)), mode="edge")
    corners = [padded[:, :-1, :-1], padded[:, 1:, :-1], padded[:, :-1, 1:], padded[:, 1:, 1:]]
    assured = reduce(np.minimum, corners).max(0)
    return np.flatnonzero((reduce(np.maximum, corners) >= assured).any((1, 2))).tolist()


def _percent(part: int, whole: int) -> float | None:
    return 100 * part / whole if whole else None
