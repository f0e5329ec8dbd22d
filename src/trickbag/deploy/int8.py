"""Int8 versions of a float ONNX file, from the fastest to the most careful."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from ..console import note, progress
from .equalize import equalize
from .graph import quietly
from .rounding import round_carefully
from .runtime import OnnxModel, feed

_WEIGHTED = ("Conv", "Gemm", "MatMul")
_PASSED_THROUGH = ("Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat")
_IMAGES_A_RANGE = 4
_IMAGES_FOR_SENSITIVITY = 16
_MOST_GROUPS = 24


class _Reader(CalibrationDataReader):
    def __init__(self, views: np.ndarray) -> None:
        self._feeds = (feed(views[at : at + _IMAGES_A_RANGE]) for at in range(0, len(views), _IMAGES_A_RANGE))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def int8_attempts(source: Path, target: Path, views: np.ndarray) -> Iterator[int]:
    """Write one version after another to `target`; after each, yield how many layers it keeps in float.

    `views` are training images. The layers kept are those whose rounding moves the logits most.
    """
    model = onnx.load(source)
    equalize(model, views)
    onnx.save(model, source := source.with_suffix(".equalized.onnx"))
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    layers = [node for node in graph.node if node.op_type in _WEIGHTED and node.input[1] in constants]

    def write(chosen: Sequence[onnx.NodeProto], images: np.ndarray) -> None:
        _quantize(source, target, _with_what_joins_them(graph, chosen), images)

    write(layers, views)
    yield 0

    note("Rounding the weights with more care.")
    round_carefully(model, views)
    onnx.save(model, source)
    write(layers, views)
    yield 0

    few = views[:_IMAGES_FOR_SENSITIVITY]
    expected = OnnxModel(source).forward(few)
    size = -(-len(layers) // _MOST_GROUPS)
    groups = [layers[at : at + size] for at in range(0, len(layers), size)]
    errors = []
    with progress("Finding the sensitive layers") as update:
        for group in groups:
            write(group, few)
            errors.append(np.square(OnnxModel(target).forward(few) - expected).mean())
            update(len(errors) / len(groups))
    most_robust_first = [groups[place] for place in np.argsort(errors)]
    for kept in sorted({1, 2, 4, 8, len(groups) // 2} & set(range(1, len(groups) // 2 + 1))):
        chosen = [layer for group in most_robust_first[:-kept] for layer in group]
        write(chosen, views)
        yield len(layers) - len(chosen)


def _with_what_joins_them(graph: onnx.GraphProto, layers: Sequence[onnx.NodeProto]) -> list[str]:
    """Add the activations, pools and sums that read only int8, so that values stay int8 between layers."""
    names = {layer.name for layer in layers}
    constants = {tensor.name for tensor in graph.initializer}
    in_int8: set[str] = set()
    for node in graph.node:
        inputs = set(node.input) - {""} - (set() if node.op_type == "Add" else constants)
        if node.name in names or (node.op_type in (*_PASSED_THROUGH, "Add") and inputs <= in_int8):
            names.add(node.name)
            in_int8.update(node.output)
    return sorted(names)


def _quantize(source: Path, target: Path, nodes: list[str], views: np.ndarray) -> None:
    with quietly():
        quantize_static(
            source,
            target,
            _Reader(views),
            nodes_to_quantize=nodes,
            op_types_to_quantize=[*_WEIGHTED, *_PASSED_THROUGH, "Add"],
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            per_channel=True,
            # x86 without VNNI sums pairs of products in 16 bits, which full 8-bit weights overflow.
            reduce_range=True,
            # The mean of small batches' extremes, so that one outlier does not coarsen every value.
            extra_options={"CalibMovingAverage": True},
        )
