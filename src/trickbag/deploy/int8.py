"""Int8 versions of a float graph, from the fastest to the most careful."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx

from ..console import note, progress
from .inspection import inner_values
from .quantizer import Quantizer
from .rounding import round_carefully

_IMAGES_FOR_RANGES = 64
_IMAGES_FOR_ROUNDING = 256
_IMAGES_FOR_SENSITIVITY = 16
_MOST_GROUPS = 24


def int8_attempts(
    model: onnx.ModelProto, training_views: Callable[[int], np.ndarray]
) -> Iterator[tuple[onnx.ModelProto, int]]:
    """Each version, and how many layers it keeps in float because their rounding moves the logits most.

    `training_views` gives at most so many training images.
    """
    note("Calibrating.")
    views = training_views(_IMAGES_FOR_RANGES)
    quantizer = Quantizer(model, views)
    layers = quantizer.layers
    yield quantizer.quantized(layers), 0

    note("Rounding the weights with more care.")
    quantizer.rounded = round_carefully(model, layers, training_views(_IMAGES_FOR_ROUNDING))
    if quantizer.rounded:
        yield quantizer.quantized(layers), 0

    groups = _most_robust_first(quantizer, views[:_IMAGES_FOR_SENSITIVITY])
    half = len(groups) // 2
    for kept in sorted(count for count in {1, 2, 4, 8, half} if 0 < count <= half):
        chosen = [layer for group in groups[:-kept] for layer in group]
        yield quantizer.quantized(chosen), len(layers) - len(chosen)


def _most_robust_first(quantizer: Quantizer, views: np.ndarray) -> list[list[onnx.NodeProto]]:
    """Groups of neighbouring layers, by how little the logits move when that group alone is in int8."""

    def logits(model: onnx.ModelProto) -> np.ndarray:
        return np.array(list(inner_values(model, [model.graph.output[0].name], views)))

    layers, expected = quantizer.layers, logits(quantizer.model)
    size = math.ceil(len(layers) / _MOST_GROUPS)
    groups = [layers[at : at + size] for at in range(0, len(layers), size)]
    errors = []
    with progress("Finding the sensitive layers") as update:
        for group in groups:
            errors.append(np.square(logits(quantizer.quantized(group)) - expected).mean())
            update(len(errors) / len(groups))
    return [groups[place] for place in np.argsort(errors)]
