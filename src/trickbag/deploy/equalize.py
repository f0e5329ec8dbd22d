"""Even out channels before quantising, without changing what the float graph computes.

A fused RepVGG has channels that are almost silent and are read with huge weights. One int8 scale for all channels
then rounds away either those channels or all other weights.
"""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx.numpy_helper import from_array, to_array

from .inspection import Extremes, constants, readers_by_tensor

_KEEPS_POSITIVE_SCALES = ("Relu", "LeakyRelu", "MaxPool", "AveragePool")
_QUIETEST = 1e-4  # Of the largest channel; a silent one would ask for an infinite scale.


def equalize(graph: onnx.GraphProto, extremes: Extremes) -> None:
    """Between two convs, divide each channel by a factor and multiply the weights that read it by the same.

    Only measured tensors are changed, and their `extremes` with them.
    """
    tensors = constants(graph)

    def multiply(name: str, factors: np.ndarray) -> None:
        values = to_array(tensors[name])
        factors = factors.reshape(factors.shape + (1,) * (values.ndim - factors.ndim))
        tensors[name].CopyFrom(from_array((values * factors).astype(values.dtype), name))

    for writer, *between, reader in _chains(graph):
        if reader.input[0] not in extremes:
            continue
        peak = np.abs(extremes[reader.input[0]]).max((0, 1))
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
        for name in extremes.keys() & {node.output[0] for node in (writer, *between)}:
            extremes[name] /= factors


def _chains(graph: onnx.GraphProto) -> Iterator[list[onnx.NodeProto]]:
    """From one conv to another, where each node alone reads the one before."""
    readers = readers_by_tensor(graph)
    unshared = {name for name in constants(graph) if len(readers[name]) == 1}

    def is_conv(node: onnx.NodeProto) -> bool:
        return node.op_type == "Conv" and set(node.input[1:]) <= unshared

    for writer in filter(is_conv, graph.node):
        chain, after = [writer], readers[writer.output[0]]
        while len(after) == 1 and after[0].op_type in _KEEPS_POSITIVE_SCALES:
            chain, after = chain + after, readers[after[0].output[0]]
        if len(after) == 1 and is_conv(after[0]):
            yield chain + after
