"""Post-training quantisation: int8 versions of a float graph, from the fastest to the most accurate.

The graph is calibrated once, however many versions are tried.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData

from ..console import note, progress
from .conversion import quietly
from .equalize import equalize
from .gptq import gptq_round
from .inspection import constants, inner_values, measure_extremes, readers_by_tensor

_IMAGES_FOR_RANGES = 64
_IMAGES_FOR_ROUNDING = 256
_IMAGES_FOR_SENSITIVITY = 16
_MAX_GROUPS = 24
_LINEAR = ("Gemm", "MatMul")
_WEIGHTED = ("Conv", *_LINEAR)
_JOINING = ("Add", "Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat")
_IMAGES_PER_RANGE = 4


class Quantizer:
    def __init__(self, model: onnx.ModelProto, views: np.ndarray) -> None:
        """`views` are training images. The model is equalised in place."""
        self.model, self.layers = model, _layers_worth_int8(model.graph)
        self.rounded: dict[str, onnx.TensorProto] = {}  # Weights that a layer uses instead of its own, in int8.
        touched = {name for node in self._with_joints(self.layers) for name in (*node.input, *node.output)}
        extremes = measure_extremes(model, sorted(touched - {"", *constants(model.graph)}), views)
        equalize(model.graph, extremes)
        self._ranges = {name: _typical_range(values) for name, values in extremes.items()}

    def quantized(self, layers: Sequence[onnx.NodeProto]) -> onnx.ModelProto:
        model = copy.deepcopy(self.model)
        tensors = constants(model.graph)
        for name in self.rounded.keys() & {layer.input[1] for layer in layers}:
            tensors[name].CopyFrom(self.rounded[name])
        with quietly():
            quantizer = QDQQuantizer(
                model,
                per_channel=True,
                # x86 without VNNI sums pairs of products in 16 bits, which full 8-bit weights overflow.
                reduce_range=True,
                weight_qType=QuantType.QInt8,
                activation_qType=QuantType.QUInt8,
                tensors_range=TensorsData(CalibrationMethod.MinMax, self._ranges),
                nodes_to_quantize=[node.name for node in self._with_joints(layers)],
                nodes_to_exclude=[],
                op_types_to_quantize=[*_WEIGHTED, *_JOINING],
                # Their kernels can put out floats. Rounded logits would tie, and the surest ones be clipped.
                extra_options={"OpTypesToExcludeOutputQuantization": _LINEAR},
            )
            quantizer.quantize_model()
        quantizer.model.topological_sort()
        return quantizer.model.model

    def _with_joints(self, layers: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
        """Add the activations, pools and sums that read only int8, so that values stay int8 between convs."""
        chosen, fixed = {layer.name for layer in layers}, constants(self.model.graph)
        nodes = []
        in_int8: set[str] = set()
        for node in self.model.graph.node:
            inputs = node.input if node.op_type == "Add" else [name for name in node.input if name not in fixed]
            if node.name in chosen or (node.op_type in _JOINING and in_int8.issuperset(filter(None, inputs))):
                nodes.append(node)
                in_int8.update(() if node.op_type in _LINEAR else node.output)
        return nodes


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
    quantizer.rounded = gptq_round(model, layers, training_views(_IMAGES_FOR_ROUNDING))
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
    size = math.ceil(len(layers) / _MAX_GROUPS)
    groups = [layers[at : at + size] for at in range(0, len(layers), size)]
    errors = []
    with progress("Finding the sensitive layers") as update:
        for group in groups:
            errors.append(np.square(logits(quantizer.quantized(group)) - expected).mean())
            update(len(errors) / len(groups))
    return [groups[place] for place in np.argsort(errors)]


def _layers_worth_int8(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """A conv's output is always rounded, so two cheap kinds stay in float.

    One gives the logits. The others feed a layer norm, as in ConvNeXt, and would cause most of the error.
    """
    fixed, readers = constants(graph), readers_by_tensor(graph)

    def feeds_layer_norm(node: onnx.NodeProto) -> bool:
        return any(
            reader.op_type == "LayerNormalization" or (reader.op_type == "Transpose" and feeds_layer_norm(reader))
            for reader in readers[node.output[0]]
        )

    layers = [node for node in graph.node if node.op_type in _WEIGHTED and node.input[1] in fixed]
    return [
        layer for layer in layers if layer.op_type != "Conv" or not (layer is layers[-1] or feeds_layer_norm(layer))
    ]


def _typical_range(extremes: np.ndarray) -> tuple[np.float32, np.float32]:
    """The mean of small batches' extremes, so that one outlier does not coarsen every value."""
    batches = np.array_split(extremes, max(1, len(extremes) // _IMAGES_PER_RANGE))
    return np.mean([batch.min() for batch in batches]), np.mean([batch.max() for batch in batches])
