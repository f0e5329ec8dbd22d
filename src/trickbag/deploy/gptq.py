"""Round conv weights so that their errors cancel on real inputs (Frantar et al., "GPTQ", 2022).

A fused identity branch makes one weight of each filter many times larger than the rest, which get few levels.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx.helper import get_attribute_value
from onnx.numpy_helper import from_array, to_array
from torch import Tensor
from torch.nn import functional as F

from .inspection import constants, inner_values

_LEVELS = 64  # On each side of zero, as ONNX Runtime has them with its reduced range.
_DAMPING = 0.01
_ENOUGH_PATCHES = 8192
_MIN_IMAGES = 16
_MAX_WEIGHTS_PER_FILTER = 5000
_BLOCK = 128


def gptq_round(
    model: onnx.ModelProto, layers: Sequence[onnx.NodeProto], views: np.ndarray
) -> dict[str, onnx.TensorProto]:
    """The weights of the ungrouped convs, by name, on the grid that the quantiser will use. They stay floats."""
    tensors = constants(model.graph)
    convs = [node for node in layers if _can_be_rounded(node, tensors[node.input[1]].dims[1:])]
    if not convs:
        return {}
    inputs: list[list[np.ndarray]] = [[] for _ in convs]
    for values in inner_values(model, [conv.input[0] for conv in convs], views):
        for conv, kept, value in zip(convs, inputs, values, strict=True):
            patches = len(kept) * value[0, 0].size / np.prod(_setting(conv, "strides", 1))
            if len(kept) < _MIN_IMAGES or patches < _ENOUGH_PATCHES:
                kept.append(value)

    rounded = {}
    for conv, kept in zip(convs, inputs, strict=True):
        name = conv.input[1]
        weight, maps = torch.tensor(to_array(tensors[name])), torch.from_numpy(np.concatenate(kept))
        window = _setting(conv, "dilations", 1), _setting(conv, "pads", [0, 0])[:2], _setting(conv, "strides", 1)
        rows = F.unfold(maps, weight.shape[2:], *window).mT.flatten(0, 1)
        rounded[name] = from_array(round_weights(weight.flatten(1), rows.T @ rows).view_as(weight).numpy(), name)
    return rounded


def _can_be_rounded(layer: onnx.NodeProto, filter_shape: Sequence[int]) -> bool:
    is_plain_conv = layer.op_type == "Conv" and len(filter_shape) == 3 and _setting(layer, "group", 1) == 1
    return is_plain_conv and math.prod(filter_shape) <= _MAX_WEIGHTS_PER_FILTER


def _setting(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((get_attribute_value(each) for each in node.attribute if each.name == name), default)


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
