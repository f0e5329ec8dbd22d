"""Even out channels before quantising, without changing what the float graph computes.

A fused RepVGG has channels that are almost silent and are read with huge weights. One int8 scale for all channels
then rounds away either those channels or all other weights.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx
import onnxruntime
from onnx.numpy_helper import from_array, to_array

from .runtime import feed

_KEEPS_POSITIVE_SCALES = ("Relu", "LeakyRelu", "MaxPool", "AveragePool")
_QUIETEST = 1e-4  # Of the largest channel; a silent one would ask for an infinite scale.


def equalize(model: onnx.ModelProto, views: np.ndarray) -> None:
    """Between two convs, divide each channel by a factor and multiply the weights that read it by the same."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    links = _links(model.graph)
    peaks = _channel_peaks(model, [reader.input[0] for _, reader in links], views)

    def multiply(name: str, factors: np.ndarray) -> None:
        values = to_array(tensors[name])
        factors = factors.reshape(factors.shape + (1,) * (values.ndim - factors.ndim))
        tensors[name].CopyFrom(from_array((values * factors).astype(values.dtype), name))

    for (writer, reader), peak in zip(links, peaks, strict=True):
        kernel = np.abs(to_array(tensors[reader.input[1]]))
        groups = len(peak) // kernel.shape[1]
        reach = kernel.reshape(groups, len(kernel) // groups, kernel.shape[1], -1).max((1, 3)).flatten()
        if not (peak.any() and reach.any()):
            continue
        # Afterwards a channel's values and its weights are both in proportion to the root of their product.
        factors = np.sqrt(np.maximum(peak / peak.max(), _QUIETEST) / np.maximum(reach / reach.max(), _QUIETEST))
        factors /= np.median(factors)
        for name in writer.input[1:]:
            multiply(name, 1 / factors)
        multiply(reader.input[1], factors.reshape(groups, -1).repeat(len(kernel) // groups, axis=0))


def _links(graph: onnx.GraphProto) -> list[tuple[onnx.NodeProto, onnx.NodeProto]]:
    """Pairs of convs of which the second alone reads the first's output."""
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    own = {tensor.name for tensor in graph.initializer if len(readers[tensor.name]) == 1}

    def is_conv(node: onnx.NodeProto) -> bool:
        return node.op_type == "Conv" and set(node.input[1:]) <= own

    links = []
    for writer in filter(is_conv, graph.node):
        after = readers[writer.output[0]]
        while len(after) == 1 and after[0].op_type in _KEEPS_POSITIVE_SCALES:
            after = readers[after[0].output[0]]
        if len(after) == 1 and is_conv(after[0]):
            links.append((writer, after[0]))
    return links


def _channel_peaks(model: onnx.ModelProto, names: list[str], views: np.ndarray) -> list[np.ndarray]:
    each_image = (
        [np.abs(value[0]).reshape(value.shape[1], -1).max(1) for value in values]
        for values in inner_values(model, names, views)
    )
    return [np.max(peaks, axis=0) for peaks in zip(*each_image, strict=True)]


def inner_values(model: onnx.ModelProto, names: list[str], views: np.ndarray) -> Iterator[list[np.ndarray]]:
    """The named tensors of the graph, for one image after another."""
    probe = copy.deepcopy(model)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in set(names))
    session = onnxruntime.InferenceSession(probe.SerializeToString(), providers=["CPUExecutionProvider"])
    return (session.run(names, feed(view[None])) if names else [] for view in views)
