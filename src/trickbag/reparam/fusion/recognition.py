"""Recognise the torch calls that are affine maps, and note the map on each one's node.

A rule has the signature of the torch function that it reads, so Python matches up the arguments.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .affine import Affine, Conv, NotExact, Scale, Window, swap_channels
from .axes import from_end
from .nodes import LAYER_CALLS, Facts, facts, is_constant, op_name, operand, operands
from .report import Reasons

Ints = int | tuple[int, ...] | list[int]


def recognise(graph: Graph, reasons: Reasons) -> None:
    for node in list(graph.nodes):
        if op_name(node) == "size":
            _read_size_upstream(node)
        known, sources = facts(node), operands(node)
        if known.dtype is None or not known.dtype.is_floating_point or known.has_effect or known.reads_overwritten:
            continue
        if {facts(source).dtype for source in sources} != {known.dtype}:
            continue
        if len(node.args) == 2 and all(argument in sources for argument in node.args):
            known.signs = _signs(node)
        elif len(sources) == 1:
            try:
                known.step = _step(node, sources[0])
            except NotExact as cause:
                reasons.note([node], str(cause))


def norm_arguments(node: Node) -> dict[str, Any]:
    """The arguments of a call of `torch.nn.functional.batch_norm`, by name."""
    call = _bind(_batch_norm, node)
    call.apply_defaults()
    return call.arguments


def _bind(rule: Callable[..., Any], node: Node) -> inspect.BoundArguments:
    """A call's arguments, with constants as tensors and the input as its facts."""

    def resolve(argument: Node) -> Any:
        return facts(argument).constant if is_constant(argument) else facts(argument)

    return inspect.signature(rule).bind(*map_arg(node.args, resolve), **map_arg(node.kwargs, resolve))


def _precise(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().cpu().double()
    return torch.tensor(value, dtype=torch.float64, device="cpu")


def _read_size_upstream(size: Node) -> None:
    """Reading a tensor's size would keep it alive, so ask the earliest tensor with the same length."""
    source, axis = size.args
    assert isinstance(source, Node)
    assert isinstance(axis, int)
    axis = from_end(axis, source)
    while (step := facts(source).step) is not None:
        if isinstance(step, Conv) and axis >= step.axis:
            if axis == step.axis or step.is_transposed:
                break
            if step.windows[axis].stride != 1 or step.windows[axis].growth:
                break
        source = operand(source)
    size.update_arg(0, source)


def _signs(node: Node) -> tuple[float, ...]:
    sign = {"add": 1, "sub": -1, "subtract": -1}.get(op_name(node))
    alpha = node.kwargs.get("alpha", 1)
    same_shape = all(facts(source).shape == facts(node).shape for source in node.all_input_nodes)
    if sign is None or not same_shape or not isinstance(alpha, int | float) or "out" in node.kwargs:
        return ()
    return (1, sign * alpha)


def _step(node: Node, source: Node) -> Affine | None:
    rule = _torch_batch_norm if node.target is torch.batch_norm else _RULES.get(op_name(node))
    if rule is None:
        return None
    try:
        call = _bind(rule, node)
    except TypeError:  # an overload that the rule does not cover
        return None
    if not isinstance(call.args[0], Facts) and rule not in (_add, _subtract, _times):
        return None  # the input is the weight or the divisor
    step = rule(*call.args, **call.kwargs)
    return None if isinstance(step, Scale) and facts(node).shape != facts(source).shape else step


def _each(value: Ints, dims: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * dims if len(values) == 1 else values


def _conv(
    input: Facts,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Conv | None:
    if not isinstance(weight, Tensor) or weight.dim() < 2:
        return None
    if bias is not None and (not isinstance(bias, Tensor) or bias.shape != weight.shape[:1]):
        return None
    dims = weight.dim() - 2
    sides = _each(0 if isinstance(padding, str) else padding, dims)
    axes = zip(weight.shape[2:], _each(stride, dims), _each(dilation, dims), sides, sides, strict=True)
    windows = tuple(Window(*axis) for axis in axes)
    if padding == "same":
        windows = tuple(replace(w, before=(w.span - 1) // 2, after=w.span // 2) for w in windows)
    return Conv(
        weight.shape[1] * groups,
        weight.shape[0],
        groups,
        windows,
        lambda: (_precise(weight), None if bias is None else _precise(bias)),
        shifts=bias is not None and bool(bias.any()),
    )


def _transposed_conv(
    input: Facts,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Conv | None:
    if not isinstance(weight, Tensor):
        return None
    conv = _conv(input, swap_channels(weight, groups), bias, stride, padding, dilation, groups)
    return conv and replace(conv, output_padding=_each(output_padding, len(conv.windows)))


def _matmul(input: Facts, other: Tensor) -> Conv | None:
    return _conv(input, other.T) if isinstance(other, Tensor) and other.dim() == 2 else None


def _batch_norm(
    input: Facts,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Scale:
    if training or running_mean is None or running_var is None:
        raise NotExact("it normalises with each batch's own statistics")
    factor = _precise(1 if weight is None else weight) / (_precise(running_var) + eps).sqrt()
    shift = _precise(0 if bias is None else bias) - factor * _precise(running_mean)
    return Scale(factor, shift, 1 - len(input.shape), is_norm=True)


def _torch_batch_norm(
    input: Facts, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, training: bool, *rest: Any
) -> Scale:
    _, eps, _ = rest
    return _batch_norm(input, mean, var, weight, bias, training, eps=eps)


def _elementwise(factor: Tensor | float, shift: Tensor | float | None = None) -> Scale | None:
    """A scale, if the constants vary along one axis at most."""
    values = torch.broadcast_tensors(_precise(factor), _precise(0 if shift is None else shift))
    axes = [axis for axis in range(-values[0].dim(), 0) if values[0].shape[axis] != 1]
    if len(axes) > 1 or not all(value.isfinite().all() for value in values):
        return None
    shifts = isinstance(shift, Tensor) or bool(shift)
    return Scale(values[0].flatten(), values[1].flatten() if shifts else None, next(iter(axes), None))


def _add(input: Any, other: Any, *, alpha: float = 1) -> Scale | None:
    return _elementwise(1, alpha * other) if isinstance(input, Facts) else _elementwise(alpha, input)


def _subtract(input: Any, other: Any, *, alpha: float = 1) -> Scale | None:
    return _add(input, other, alpha=-alpha)


def _times(input: Any, other: Any) -> Scale | None:
    return _elementwise(other if isinstance(input, Facts) else input)


def _sampling(input: Facts, windows: list[Window], gain: float = 1, mode: str = "zeros") -> Conv | None:
    """Pooling, padding or slicing, as a depthwise convolution with one value in every tap."""
    dims = len(input.shape) - 2
    if not 1 <= dims <= 3 or any(window != Window() for window in windows[:-dims]):
        return None
    windows = ([Window()] * dims + windows)[-dims:]
    channels = input.shape[1]
    weight = _precise(gain).expand(channels, 1, *(window.size for window in windows))
    return Conv(channels, channels, channels, tuple(windows), lambda: (weight, None), is_layer=False, padding_mode=mode)


def _average_pool(
    dims: int,
    input: Facts,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Conv | None:
    axes = zip(_each(kernel_size, dims), _each(stride or kernel_size, dims), _each(padding, dims), strict=True)
    windows = [Window(size, step, 1, side, side) for size, step, side in axes]
    if ceil_mode and any(window.stride > 1 for window in windows):
        raise NotExact("with ceil_mode its last window depends on the input's size")
    if not count_include_pad and not divisor_override and any(window.pads for window in windows):
        raise NotExact("it averages over fewer pixels at the border")
    return _sampling(input, windows, 1 / (divisor_override or math.prod(window.size for window in windows)))


def _pad(input: Facts, pad: list[int], mode: str = "constant", value: float | None = None) -> Conv | None:
    windows = [Window(before=pad[at], after=pad[at + 1]) for at in reversed(range(0, len(pad), 2))]
    if value or (mode != "constant" and min(pad) < 0):
        return None
    return _sampling(input, windows, mode="zeros" if mode == "constant" else mode)


def _slice(input: Facts, index: Any) -> Conv | None:
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(part is ... or isinstance(part, slice) for part in parts):
        return None
    at = parts.index(...) if ... in parts else len(parts)
    parts[at : at + 1] = [slice(None)] * (len(input.shape) - len(parts) + parts.count(...))
    bounds = [bound for part in parts for bound in (part.start, part.stop, part.step)]
    if not all(isinstance(bound, int | None) for bound in bounds):
        return None
    if any((part.start or 0) < 0 or (part.stop is not None and part.stop >= 0) for part in parts):
        return None  # a fixed length, which is no fixed crop
    windows = [Window(1, part.step or 1, 1, -(part.start or 0), part.stop or 0) for part in parts]
    return _sampling(input, windows)


_RULES: dict[str, Callable[..., Affine | None]] = {
    **dict.fromkeys(LAYER_CALLS, _conv),
    **{f"conv_transpose{dims}d": _transposed_conv for dims in (1, 2, 3)},
    **{f"avg_pool{dims}d": partial(_average_pool, dims) for dims in (1, 2, 3)},
    **dict.fromkeys(("matmul", "__matmul__", "mm"), _matmul),
    **dict.fromkeys(("sub", "subtract"), _subtract),
    **dict.fromkeys(("mul", "multiply"), _times),
    **dict.fromkeys(("div", "divide", "true_divide"), lambda input, other: _elementwise(1 / _precise(other))),
    **dict.fromkeys(("neg", "negative"), lambda input: Scale.by(-1)),
    **dict.fromkeys(("clone", "contiguous"), lambda input: Scale.by(1)),
    "add": _add,
    "__rsub__": lambda input, other: _elementwise(-1, other),
    "batch_norm": _batch_norm,
    "pad": _pad,
    "__getitem__": _slice,
}
