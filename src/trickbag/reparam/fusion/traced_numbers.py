"""Sizes during tracing: numbers that record the arithmetic done on them."""

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.fx import Node


class Recorder(Protocol):
    """The tracer, as a number sees it."""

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
