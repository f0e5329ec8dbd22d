"""What a call does to a tensor's axes. Axes count from the end, as in broadcasting: the last one is -1."""

import re
from typing import Any

from torch.fx import Node

from .nodes import LAYER_CALLS, facts, op_name, operands

_KEEP_SHAPE = frozenset({
    "batch_norm", "clone", "contiguous", "dropout", "elu", "gelu", "group_norm", "hardsigmoid", "hardswish",
    "hardtanh", "layer_norm", "leaky_relu", "mish", "relu", "relu6", "sigmoid", "silu", "softmax", "tanh",
})  # fmt: skip
_BROADCAST = frozenset({"add", "sub", "mul", "div"})


def from_end(axis: int, tensor: Node) -> int:
    rank = len(facts(tensor).shape)
    return axis % rank - rank


def all_axes(tensor: Node) -> range:
    return range(-len(facts(tensor).shape), 0)


def spatial_dims(call: Node) -> int:
    """2 for `conv2d` or `max_pool2d`, and 0 for a call without such a name."""
    found = re.search(r"(\d)d", op_name(call))
    return int(found[1]) if found else 0


def listed_arguments(node: Node) -> list[Any]:
    """What follows the tensor, whether written `f(x, a, b)`, `f(x, (a, b))` or with keywords."""
    rest = [*node.args[1:], *node.kwargs.values()]
    return list(rest[0]) if len(rest) == 1 and isinstance(rest[0], tuple | list) else rest


def axis_order(node: Node) -> list[int] | None:
    """For a transposition, the input's axis that each axis of the output is."""
    name, axes = op_name(node), listed_arguments(node)
    if name not in ("permute", "transpose") or not all(isinstance(axis, int) for axis in axes):
        return None
    if name == "permute":
        return [from_end(axis, node) for axis in axes]
    order = list(all_axes(node))
    order[axes[0]], order[axes[1]] = order[axes[1]], order[axes[0]]
    return order


def fixed_axes(node: Node) -> frozenset[int]:
    """The axes of a call's result that provably have one length for every input."""
    if not node.args or not isinstance(node.args[0], Node):
        return frozenset()
    name, inherited = op_name(node).rstrip("_"), facts(node.args[0]).fixed
    if name in _KEEP_SHAPE:
        return inherited
    if name in _BROADCAST:
        return _fixed_by_broadcasting(node)
    if name in LAYER_CALLS and set(operands(node)) <= {node.args[0]}:
        return inherited | {-spatial_dims(node) - 1}
    if (order := axis_order(node)) is not None:
        return frozenset(axis for axis in all_axes(node) if order[axis] in inherited)
    if name in ("reshape", "view"):
        return _stated(listed_arguments(node))
    if name.startswith(("adaptive_avg_pool", "adaptive_max_pool")):
        dims, lengths = spatial_dims(node), listed_arguments(node)
        unpooled = {axis for axis in inherited if axis < -dims}
        return _stated(lengths * dims if len(lengths) == 1 else lengths) | unpooled
    return frozenset()


def _stated(lengths: list[Any]) -> frozenset[int]:
    """The axes whose length is a plain number, as opposed to -1 or a traced size."""
    return frozenset(axis for axis in range(-len(lengths), 0) if type(lengths[axis]) is int and lengths[axis] > 0)


def _fixed_by_broadcasting(node: Node) -> frozenset[int]:
    tensors = [facts(source) for source in node.all_input_nodes if facts(source).dtype]

    def is_fixed(axis: int) -> bool:
        having = [tensor for tensor in tensors if -axis <= len(tensor.shape)]
        lengths = [tensor.shape[axis] for tensor in having if axis in tensor.fixed]
        return len(lengths) == len(having) or any(length > 1 for length in lengths)

    return frozenset(filter(is_fixed, all_axes(node))) if tensors else frozenset()
