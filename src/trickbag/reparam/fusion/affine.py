"""The algebra of fusion: affine maps, and how they compose in series and add in parallel.

Geometry is worked out at once and weights only on demand, so a merge can be priced before it is computed.
All weights are float64 on the CPU.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

import torch
from torch import Tensor

Weights = tuple[Tensor, Tensor | None]  # the kernel and the bias


class NotExact(Exception):
    """Two maps have no exact merged form. The message says why."""


@dataclass(frozen=True, eq=False)
class Scale:
    """`x * factor + shift` along one axis, counted from the end. With no axis, both are single numbers."""

    factor: Tensor
    shift: Tensor | None = None
    axis: int | None = None
    is_norm: bool = False

    @classmethod
    def by(cls, factor: float) -> "Scale":
        return cls(torch.tensor([factor], dtype=torch.float64, device="cpu"))

    @property
    def shifts(self) -> bool:
        return self.shift is not None and bool(self.shift.any())

    def select(self, channels: Tensor | slice, axis: int) -> "Scale":
        """The same map for a tensor whose `axis` holds the given channels."""
        if self.axis is None:
            return self
        shift = None if self.shift is None else self.shift[channels]
        return replace(self, factor=self.factor[channels], shift=shift, axis=axis)


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one axis. Negative padding crops."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def pads(self) -> bool:
        return self.before > 0 or self.after > 0

    @property
    def growth(self) -> int:
        """The output's length less the input's, were the stride 1."""
        return self.before + self.after - self.span + 1


@dataclass(frozen=True, eq=False)
class Conv:
    """A convolution over `len(windows)` axes. With none it is a linear layer."""

    in_channels: int
    out_channels: int
    groups: int
    windows: tuple[Window, ...]
    weights: Callable[[], Weights]
    shifts: bool = False  # whether the bias may differ from zero
    is_layer: bool = True  # False for pooling, padding and slicing, which must not become layers alone
    padding_mode: str = "zeros"
    output_padding: tuple[int, ...] | None = None  # set for a transposed convolution alone

    @property
    def axis(self) -> int:
        return -len(self.windows) - 1

    @property
    def kernel_size(self) -> tuple[int, ...]:
        return tuple(window.size for window in self.windows)

    @property
    def pads(self) -> bool:
        return any(window.pads for window in self.windows)

    @property
    def is_transposed(self) -> bool:
        return self.output_padding is not None

    @property
    def is_depthwise(self) -> bool:
        return self.in_channels == self.out_channels == self.groups

    @property
    def padding(self) -> list[int]:
        """In the order that `torch.nn.functional.pad` takes."""
        return [side for window in reversed(self.windows) for side in (window.before, window.after)]

    @property
    def pad_mode(self) -> str:
        """By the name that `torch.nn.functional.pad` has for it."""
        return "constant" if self.padding_mode == "zeros" else self.padding_mode

    @property
    def pads_evenly(self) -> bool:
        return all(window.before == window.after >= 0 for window in self.windows)


Affine = Scale | Conv


def is_layer(step: Affine | None) -> TypeGuard[Conv]:
    return isinstance(step, Conv) and step.is_layer


def is_norm(step: Affine | None) -> TypeGuard[Scale]:
    return isinstance(step, Scale) and step.is_norm


def is_identity(step: Affine | None) -> bool:
    return isinstance(step, Scale) and step.axis is None and step.shift is None and step.factor.item() == 1


def refuse_transposed(*convs: Conv) -> None:
    if any(conv.is_transposed for conv in convs):
        raise NotExact("a transposed convolution takes in only a scale that follows it")


def swap_channels(weight: Tensor, groups: int) -> Tensor:
    """Between the kernel layouts of a transposed convolution and a plain one, either way."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def as_conv(step: Affine, channels: int, dims: int) -> Conv:
    """`step` as a convolution over `dims` axes; a scale becomes a depthwise one of `channels`."""
    if step.axis not in (None, -dims - 1):
        raise NotExact("they act on different axes")
    if isinstance(step, Conv):
        return step
    weight = step.factor.expand(channels).reshape(channels, 1, *[1] * dims)
    bias = None if step.shift is None else step.shift.expand(channels)
    windows = (Window(),) * dims
    return Conv(channels, channels, channels, windows, lambda: (weight, bias), step.shifts, is_layer=False)


def _regroup(weight: Tensor, groups: int, fewer: int) -> Tensor:
    """The same kernel with fewer groups, filled out with zeros."""
    if groups == fewer:
        return weight
    joined = groups // fewer
    blocks = weight.unflatten(0, (fewer, joined, -1))
    wide = weight.new_zeros(*blocks.shape[:3], joined, *weight.shape[1:])
    for block in range(joined):
        wide[:, block, :, block] = blocks[:, block]
    return wide.flatten(3, 4).flatten(0, 2)


def add_biases(*biases: Tensor | None) -> Tensor | None:
    present = [bias for bias in biases if bias is not None]
    return sum(present[1:], present[0]) if present else None


def compose(outer: Affine, inner: Affine) -> Affine:
    """The one map that equals `outer(inner(x))` at every input size."""
    if is_identity(outer):
        return inner
    if isinstance(outer, Conv):
        return _compose_convs(outer, as_conv(inner, outer.in_channels, len(outer.windows)))
    if isinstance(inner, Scale):
        axis = _common_axis([outer, inner])
        shift = add_biases(outer.shift, None if inner.shift is None else outer.factor * inner.shift)
        return _scale(outer.factor * inner.factor, shift, axis, [outer, inner])
    scaling = as_conv(outer, inner.out_channels, len(inner.windows))
    if not inner.is_transposed:
        return _compose_convs(scaling, inner)
    # A scale of the output does not care which way the kernel slides.
    merged = _compose_convs(scaling, replace(inner, output_padding=None))
    return replace(merged, windows=inner.windows, output_padding=inner.output_padding)


def add(steps: Sequence[Affine]) -> Affine:
    """The one map that equals the sum of `steps`, wherever their outputs have one size."""
    first = next((step for step in steps if isinstance(step, Conv)), None)
    if first is None:
        scales = [step for step in steps if isinstance(step, Scale)]
        factor = torch.stack(torch.broadcast_tensors(*(scale.factor for scale in scales))).sum(0)
        return _scale(factor, add_biases(*(scale.shift for scale in scales)), _common_axis(scales), scales)
    convs = [as_conv(step, first.in_channels, len(first.windows)) for step in steps]
    mode = _common_padding_mode(convs)
    windows = tuple(_cover(axis) for axis in zip(*(conv.windows for conv in convs), strict=True))
    groups = math.gcd(*(conv.groups for conv in convs))

    def weights() -> Weights:
        kernel, bias = _blank_kernel(first.in_channels, first.out_channels, groups, windows), None
        for conv in convs:
            weight, own_bias = conv.weights()
            taps = [
                _taps(window, window.before - own.before, own)
                for window, own in zip(windows, conv.windows, strict=True)
            ]
            kernel[:, :, *taps] += _regroup(weight, conv.groups, groups)
            bias = add_biases(bias, own_bias)
        return kernel, bias

    return _merged(convs, first.in_channels, groups, windows, weights, mode)


def _scale(factor: Tensor, shift: Tensor | None, axis: int | None, parts: Sequence[Scale]) -> Scale:
    if shift is not None:
        factor, shift = torch.broadcast_tensors(factor, shift)
    return Scale(factor, shift, axis, any(part.is_norm for part in parts))


def _merged(
    parts: Sequence[Conv],
    in_channels: int,
    groups: int,
    windows: tuple[Window, ...],
    weights: Callable[[], Weights],
    mode: str,
) -> Conv:
    shifts, layer = any(part.shifts for part in parts), any(part.is_layer for part in parts)
    return Conv(in_channels, parts[0].out_channels, groups, windows, weights, shifts, layer, mode)


def _common_axis(scales: Sequence[Scale]) -> int | None:
    axes = {scale.axis for scale in scales} - {None}
    if len(axes) > 1:
        raise NotExact("they act on different axes")
    return next(iter(axes), None)


def _common_padding_mode(convs: Sequence[Conv]) -> str:
    refuse_transposed(*convs)
    modes = {conv.padding_mode for conv in convs if conv.pads} or {"zeros"}
    crops = any(side < 0 for conv in convs for side in conv.padding)
    if len(modes) > 1 or (crops and modes != {"zeros"}):
        raise NotExact("they pad in different ways")
    return modes.pop()


def _cover(windows: Sequence[Window]) -> Window:
    """The smallest window that holds every tap of parallel `windows`."""
    if len({window.stride for window in windows}) > 1:
        raise NotExact("their strides differ")
    before = max(window.before for window in windows)
    offsets = [before - own.before + tap * own.dilation for own in windows for tap in range(own.size)]
    dilation = math.gcd(*offsets) or 1
    after = max(window.growth for window in windows) + max(offsets) - before
    return Window(max(offsets) // dilation + 1, windows[0].stride, dilation, before, after)


def _chain(outer: Window, inner: Window) -> Window:
    """The window of `inner` followed by `outer`."""
    if outer.pads and (inner.size > 1 or min(inner.before, inner.after) < 0):
        raise NotExact("the padding between them would be lost at the border")
    step = outer.dilation * inner.stride
    dilation = math.gcd(step * (outer.size > 1), inner.dilation * (inner.size > 1)) or 1
    size = ((outer.size - 1) * step + inner.span - 1) // dilation + 1
    before, after = inner.before + outer.before * inner.stride, inner.after + outer.after * inner.stride
    return Window(size, outer.stride * inner.stride, dilation, before, after)


def _taps(whole: Window, offset: int, part: Window) -> slice:
    """Where the taps of `part`, starting `offset` pixels in, lie in the kernel of `whole`."""
    step = max(part.dilation // whole.dilation, 1)
    start = offset // whole.dilation
    return slice(start, start + (part.size - 1) * step + 1, step)


def _blank_kernel(inputs: int, outputs: int, groups: int, windows: Sequence[Window]) -> Tensor:
    sizes = [window.size for window in windows]
    return torch.zeros(outputs, inputs // groups, *sizes, dtype=torch.float64, device="cpu")


def _compose_convs(outer: Conv, inner: Conv) -> Conv:
    mode = _common_padding_mode([outer, inner])
    if outer.pads and mode == "zeros" and inner.shifts:
        raise NotExact("a bias before zero padding would change the border")
    if outer.pads and mode != "zeros" and any(window != Window() for window in inner.windows):
        raise NotExact("the padding between them would be lost at the border")
    windows = tuple(_chain(*pair) for pair in zip(outer.windows, inner.windows, strict=True))
    groups = math.gcd(outer.groups, inner.groups)

    def mix(matrix: Tensor, kernel: Tensor) -> Tensor:
        """One tap of the outer kernel applied to the whole inner kernel."""
        if outer.is_depthwise:
            return matrix[:, :, None] * kernel
        if inner.is_depthwise:
            by_group = matrix.unflatten(0, (groups, -1))[..., None]
            return (by_group * kernel.reshape(groups, 1, matrix.shape[1], -1)).flatten(0, 1)
        left = _regroup(matrix, outer.groups, groups).unflatten(0, (groups, -1))
        return left @ _regroup(kernel, inner.groups, groups).reshape(groups, left.shape[2], -1)

    def weights() -> Weights:
        (outer_weight, bias), (inner_weight, inner_bias) = outer.weights(), inner.weights()
        kernel = _blank_kernel(inner.in_channels, outer.out_channels, groups, windows)
        inner_taps = inner_weight.reshape(*inner_weight.shape[:2], -1)
        outer_taps = outer_weight.reshape(*outer_weight.shape[:2], -1)
        for index, tap in enumerate(itertools.product(*map(range, outer.kernel_size))):
            axes = zip(windows, tap, outer.windows, inner.windows, strict=True)
            taps = [_taps(whole, at * own.dilation * part.stride, part) for whole, at, own, part in axes]
            target = kernel[:, :, *taps]
            target += mix(outer_taps[:, :, index], inner_taps).reshape(target.shape)
        if inner_bias is not None:
            gain = outer_taps.sum(2).unflatten(0, (outer.groups, -1))
            bias = add_biases(bias, (gain @ inner_bias.reshape(outer.groups, -1, 1)).flatten())
        return kernel, bias

    return _merged([outer, inner], inner.in_channels, groups, windows, weights, mode)
