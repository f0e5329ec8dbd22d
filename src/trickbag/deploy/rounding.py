"""Round conv weights so that their errors cancel on real inputs (Frantar et al., "GPTQ", 2022).

A fused identity branch makes one weight of each filter many times larger than the rest, which get few levels.
"""

import numpy as np
import onnx
import torch
from onnx.helper import get_attribute_value
from onnx.numpy_helper import from_array, to_array
from torch import Tensor
from torch.nn import functional as F

from .equalize import inner_values

_LEVELS = 64  # On each side of zero, as ONNX Runtime has them with its reduced range.
_DAMPING = 0.01
_MOST_PATCHES = 8192
_MOST_WEIGHTS_A_FILTER = 5000
_BLOCK = 128


def round_carefully(model: onnx.ModelProto, views: np.ndarray) -> None:
    """Put the weights on the grid that the quantiser will use. They stay floats."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    convs = []
    for node in model.graph.node:
        settings = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "Conv" and node.input[1] in tensors and settings.get("group", 1) == 1:
            _, *shape = tensors[node.input[1]].dims
            if len(shape) == 3 and np.prod(shape) <= _MOST_WEIGHTS_A_FILTER:
                convs.append((node, shape[1:], settings))

    inputs: list[list[np.ndarray]] = [[] for _ in convs]
    for values in inner_values(model, [node.input[0] for node, _, _ in convs], views):
        for kept, value, (_, _, settings) in zip(inputs, values, convs, strict=True):
            if len(kept) < 16 or len(kept) * value[0, 0].size / np.prod(settings.get("strides", 1)) < _MOST_PATCHES:
                kept.append(value)
    for kept, (node, kernel, settings) in zip(inputs, convs, strict=True):
        window = settings.get("dilations", 1), settings.get("pads", [0, 0])[:2], settings.get("strides", 1)
        patches = F.unfold(torch.from_numpy(np.concatenate(kept)), kernel, *window).mT.flatten(0, 1)
        weight = torch.tensor(to_array(tensors[node.input[1]]))
        rounded = round_weights(weight.flatten(1), patches.T @ patches).view_as(weight)
        tensors[node.input[1]].CopyFrom(from_array(rounded.numpy(), node.input[1]))


def round_weights(weight: Tensor, gram: Tensor) -> Tensor:
    """Round column by column, and move each error onto the later columns whose inputs go with that one's."""
    order = gram.diagonal().argsort(descending=True)
    gram = gram[order][:, order].double()
    gram.diagonal().add_(_DAMPING * gram.diagonal().mean() + 1e-12)
    spread = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(gram)), upper=True).float()
    step = weight.abs().amax(1).clamp(min=1e-30) / _LEVELS
    levels = (weight.T[order] / step).contiguous()
    # Each filter's largest weight sets its grid, so it must stay.
    fixed = torch.where(levels.abs() == levels.abs().amax(0), levels.round(), torch.nan)
    for start in range(0, len(levels), _BLOCK):
        end = min(start + _BLOCK, len(levels))
        errors = torch.empty_like(levels[start:end])
        for at in range(start, end):
            rounded = torch.where(fixed[at].isnan(), levels[at].round().clamp(-_LEVELS, _LEVELS), fixed[at])
            errors[at - start] = (levels[at] - rounded) / spread[at, at]
            levels[at + 1 : end].addr_(spread[at, at + 1 : end], errors[at - start], alpha=-1)
            levels[at] = rounded
        levels[end:] -= spread[start:end, end:].T @ errors
    return (levels * step)[order.argsort()].T.contiguous()
