"""Look inside a float graph: which nodes read a tensor, and what it holds on training images."""

import copy
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx
import onnxruntime

from ..inference.onnx import feed

Extremes = dict[str, np.ndarray]  # For each tensor, (images, 2, channels): the least and the greatest values.


def readers_by_tensor(graph: onnx.GraphProto) -> dict[str, list[onnx.NodeProto]]:
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    return readers


def constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    return {tensor.name: tensor for tensor in graph.initializer}


def inner_values(model: onnx.ModelProto, names: list[str], views: np.ndarray) -> Iterator[list[np.ndarray]]:
    """The named tensors, for one image after another."""
    probe = copy.deepcopy(model)
    hidden = set(names) - {output.name for output in probe.graph.output}
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in hidden)
    session = onnxruntime.InferenceSession(probe.SerializeToString(), providers=["CPUExecutionProvider"])
    return (session.run(names, feed(view[None])) for view in views)


def measure_extremes(model: onnx.ModelProto, names: list[str], views: np.ndarray) -> Extremes:
    def of_channels(value: np.ndarray) -> np.ndarray:
        channels = value.swapaxes(0, 1).reshape(value.shape[1], -1) if value.ndim > 2 else value.reshape(1, -1)
        return np.stack([channels.min(1), channels.max(1)])

    each_image = [list(map(of_channels, values)) for values in inner_values(model, names, views)]
    return dict(zip(names, map(np.stack, zip(*each_image, strict=True)), strict=True))
