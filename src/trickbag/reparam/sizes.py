"""Sizes during tracing: numbers that record the arithmetic done on them, and axes that cannot vary."""

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.fx import Node

from .nodes import facts, op_name

_KEEP_SHAPE = frozenset({
    "batch_norm", "clone", "contiguous", "dropout", "elu", "gelu", "group_norm", "hardsigmoid", "hardswish",
    "hardtanh", "layer_norm", "leaky_relu", "mish", "relu", "relu6", "sigmoid", "silu", "softmax", "tanh",
})  # fmt: skip
_BROADCAST = frozenset({"add", "sub", "mul", "div"})


class Recorder(Protocol):
    def calculate(self, function: Callable[..., Any], *numbers: Any) -> Any: ...

    def pin(self, number: "TracedNumber") -> Any: ...


class TracedNumber:
    """A size, or a number made from sizes. Turning it into a plain Python value pins it to the example's."""

    def __init__(self, value: Any, source: Node, recorder: Recorder) -> None:
        self.value, self.source, self.recorder = value, source, recorder

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # so that `isinstance(size, int)` takes the branch that it takes untraced

    def __bool__(self) -> bool:
        truth = self if type(self.value) is bool else self.recorder.calculate(operator.ne, self, 0)
        return bool(self.recorder.pin(truth) if isinstance(truth, TracedNumber) else truth)

    def __index__(self) -> int:
        return operator.index(self.recorder.pin(self))

    def __int__(self) -> int:
        return int(self.recorder.pin(self))

    def __float__(self) -> float:
        return float(self.recorder.pin(self))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.recorder.pin(self), digits)

    def __hash__(self) -> int:
        return hash(self.recorder.pin(self))

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)


def _recording(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: TracedNumber, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        return self.recorder.calculate(function, *((*others, self) if reflected else (self, *others)))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and_", "or_"):
    setattr(TracedNumber, f"__{_name.rstrip('_')}__", _recording(getattr(operator, _name)))
    setattr(TracedNumber, f"__r{_name.rstrip('_')}__", _recording(getattr(operator, _name), reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs"):
    setattr(TracedNumber, f"__{_name}__", _recording(getattr(operator, _name)))
for _name in ("ceil", "floor", "trunc"):
    setattr(TracedNumber, f"__{_name}__", _recording(getattr(math, _name)))

# Torch's argument parser passes its own symbolic types on without asking for their values.
_TRACED_TYPES = {
    kind: type(f"Traced{symbolic.__name__}", (TracedNumber, symbolic), {})
    for kind, symbolic in ((int, torch.SymInt), (float, torch.SymFloat), (bool, torch.SymBool))
}


def traced_number(value: int | float, source: Node, recorder: Recorder) -> TracedNumber:
    kind = next(kind for kind in (bool, int, float) if isinstance(value, kind))
    return _TRACED_TYPES[kind](kind(value), source, recorder)


def plain(value: Any) -> Any:
    """`value` with the example's numbers in place of traced ones."""
    if isinstance(value, TracedNumber):
        return value.value
    if isinstance(value, slice):
        return slice(*plain((value.start, value.stop, value.step)))
    if type(value) in (tuple, list, torch.Size):
        return type(value)([plain(item) for item in value])
    return {key: plain(item) for key, item in value.items()} if type(value) is dict else value


def listed_arguments(node: Node) -> list[Any]:
    """What follows the tensor, whether written `f(x, a, b)`, `f(x, (a, b))` or with keywords."""
    rest = [*node.args[1:], *node.kwargs.values()]
    return list(rest[0]) if len(rest) == 1 and isinstance(rest[0], tuple | list) else rest


def axis_order(node: Node) -> list[int] | None:
    """For a transposition, the input's axis (from the end) that each axis of the output is."""
    rank, name, axes = len(facts(node).shape), op_name(node), listed_arguments(node)
    if name not in ("permute", "transpose") or not all(isinstance(axis, int) for axis in axes):
        return None
    if name == "permute":
        return [axis % rank - rank for axis in axes]
    order = list(range(-rank, 0))
    order[axes[0]], order[axes[1]] = order[axes[1]], order[axes[0]]
    return order


def fixed_axes(node: Node) -> frozenset[int]:
    """Axes of a call's result, from the end, that provably have one length for every input."""
    name, shape = op_name(node).rstrip("_"), facts(node).shape
    axes = range(-len(shape), 0)
    if not node.args or not isinstance(node.args[0], Node):
        return frozenset()
    inherited = facts(node.args[0]).fixed
    if name in _KEEP_SHAPE:
        return inherited
    if name in _BROADCAST:
        sources = [facts(source) for source in node.all_input_nodes if facts(source).dtype]
        known = [{axis for axis in axes if axis in s.fixed or -axis > len(s.shape)} for s in sources]
        long = {axis for s in sources for axis in s.fixed if s.shape[axis] > 1}
        return frozenset(set.intersection(*known) | long) if known else frozenset()
    if name in ("linear", "conv1d", "conv2d", "conv3d"):
        if any(source.op != "get_attr" for source in node.all_input_nodes[1:]):
            return frozenset()
        return inherited | {-1 if name == "linear" else -int(name[4]) - 1}
    if (order := axis_order(node)) is not None:
        return frozenset(axis for axis in axes if order[axis] in inherited)
    lengths = listed_arguments(node)
    if name.startswith(("adaptive_avg_pool", "adaptive_max_pool")):
        dims = int(name[17])
        lengths = lengths * dims if len(lengths) == 1 else lengths
        inherited = frozenset(axis for axis in inherited if axis < -dims)
    elif name in ("reshape", "view"):
        inherited = frozenset()
    else:
        return frozenset()
    return inherited | {-1 - at for at, size in enumerate(lengths[::-1]) if type(size) is int and size > 0}
