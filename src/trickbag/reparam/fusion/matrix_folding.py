"""Fold a convolution into a fully connected layer beside it or after it.

On maps of one size a convolution is a matrix over the flattened map, and reshapes leave that order alone.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from .affine import (
    Conv,
    NotExact,
    Scale,
    Weights,
    Window,
    add,
    add_biases,
    as_conv,
    compose,
    is_layer,
    refuse_transposed,
)
from .costs import SLOWER, cost, node_cost
from .nodes import (
    RESHAPES,
    check_length,
    erase_unused,
    facts,
    insert,
    is_private,
    op_name,
    operand,
    replace_node,
    set_step,
)
from .report import Reasons


@dataclass(frozen=True)
class _Branch:
    node: Node
    sign: float
    joint: Node  # the sum that it enters
    side: int  # which of the sum's two arguments it is


def fold_beside(root: Node, reasons: Reasons) -> bool:
    """Fold one branch of the sum at `root` into a fully connected branch that reads the same values."""
    if not facts(root).signs or facts(root).overwritten:
        return False
    branches = list(_branches(root, 1))
    for host in branches:
        dense = facts(host.node).step
        if not isinstance(dense, Conv) or not _is_dense(host.node, dense) or not is_private(host.node):
            continue
        for guest in branches:
            if guest is not host and _fold_branch(host, dense, guest, reasons):
                return True
    return False


def fold_before(node: Node, reasons: Reasons) -> bool:
    """Fold a convolution whose flattened output only a linear layer reads into that layer."""
    dense = facts(node).step
    if not isinstance(dense, Conv) or dense.windows or len(facts(node).shape) != 2:
        return False
    guest = _before_reshapes(operand(node), private=True)
    conv = facts(guest).step
    if not is_layer(conv) or not conv.windows or not is_private(guest):
        return False
    source = operand(guest)
    inputs, outputs = facts(source).shape[conv.axis :], facts(guest).shape[conv.axis :]
    if conv.is_transposed or math.prod(outputs) != dense.in_channels:
        return False

    def weights() -> Weights:
        (matrix, bias), (kernel, conv_bias) = dense.weights(), conv.weights()
        rows = matrix.reshape(-1, *outputs)
        # A row of matrix times convolution is the convolution's gradient for that row.
        _, pull_back = torch.func.vjp(lambda x: _convolve(x, kernel, conv), rows.new_zeros(len(rows), *inputs))[:2]
        carried = None if conv_bias is None else rows.flatten(2).sum(2) @ conv_bias
        return pull_back(rows)[0].flatten(1), add_biases(bias, carried)

    merged = replace(dense, in_channels=math.prod(inputs), weights=weights, shifts=True)
    if cost(merged, facts(node).shape) >= node_cost(node) + node_cost(guest):
        reasons.note([guest, node], SLOWER)
        return False
    _pin_map(node, source, conv, node)
    shape, old = (facts(node).shape[0], merged.in_channels), operand(node)
    flat = insert(node, torch.reshape, (source, (-1, shape[1])), source, shape=shape, fixed=frozenset({-1}))
    set_step(node, merged, flat, [guest, node])
    erase_unused([old])
    return True


def _before_reshapes(node: Node, private: bool = False) -> Node:
    while op_name(node) in RESHAPES and isinstance(source := node.args[0], Node):
        if facts(node).reads_overwritten or (private and not is_private(node)):
            break
        node = source
    return node


def _branches(joint: Node, sign: float) -> Iterator[_Branch]:
    for side, (part, own_sign) in enumerate(zip(joint.args, facts(joint).signs, strict=True)):
        assert isinstance(part, Node)
        node = _before_reshapes(part, private=True)
        if facts(node).signs and is_private(node):
            yield from _branches(node, sign * own_sign)
        else:
            yield _Branch(node, sign * own_sign, joint, side)


def _is_dense(node: Node, conv: Conv) -> bool:
    """A linear layer, or a 1x1 convolution of a 1x1 map, which is how one is given groups."""
    pointwise = all(window == Window() for window in conv.windows) and not conv.is_transposed
    return conv.is_layer and pointwise and math.prod(facts(node).shape[conv.axis :]) == conv.out_channels


def _fold_branch(host: _Branch, dense: Conv, guest: _Branch, reasons: Reasons) -> bool:
    """Add the guest's map to the host's, which is `dense`, and take the guest out of its sum."""
    origin = _before_reshapes(operand(host.node))
    step, source, parts = facts(guest.node).step, guest.node, [host.node]
    if _before_reshapes(source) is origin:
        step = Scale.by(1)
    elif step is not None and is_private(guest.node):
        source, parts = operand(guest.node), [host.node, guest.node]
    else:
        return False
    if _before_reshapes(source) is not origin or not host.sign:
        return False
    if source is operand(host.node) and step.axis in (None, dense.axis):
        return False  # a plain parallel branch, with no map to flatten
    axis = step.axis or dense.axis
    inputs, outputs = facts(source).shape[axis:], facts(guest.node).shape[axis:]
    if isinstance(step, Scale) and step.axis is None:
        axis, inputs, outputs = -1, (dense.in_channels,), (dense.in_channels,)
    conv = as_conv(step, inputs[0], -axis - 1)
    if (math.prod(inputs), math.prod(outputs)) != (dense.in_channels, dense.out_channels):
        return False
    try:
        matrix = _as_matrix(conv, inputs, outputs, len(dense.windows))
        merged = add([dense, compose(Scale.by(guest.sign / host.sign), matrix)])
    except NotExact as cause:
        reasons.note(parts, str(cause))
        return False
    shape = facts(host.node).shape
    if cost(merged, shape) >= sum(map(node_cost, parts)) + cost(None, shape):
        reasons.note(parts, f"parallel branches, but {SLOWER}")
        return False

    joint, other_side = guest.joint, 1 - guest.side
    rest, rest_sign = joint.args[other_side], facts(joint).signs[other_side]
    assert isinstance(rest, Node)
    _pin_map(joint, source, conv, host.node)
    _pin_map(joint, operand(host.node), dense, host.node)
    set_step(host.node, merged, operand(host.node), parts)
    if rest_sign != 1:
        rest = insert(joint, torch.mul, (rest, rest_sign), joint, step=Scale.by(rest_sign))
    replace_node(joint, rest)
    return True


def _pin_map(before: Node, source: Node, conv: Conv, host: Node) -> None:
    for axis in range(conv.axis + 1, 0):
        check_length(before, source, axis, f"{facts(host).names[0]} holds a convolution for one map size")


def _convolve(maps: Tensor, kernel: Tensor, conv: Conv, groups: int | None = None) -> Tensor:
    padded = functional.pad(maps, conv.padding, conv.pad_mode)
    strides, dilations = [w.stride for w in conv.windows], [w.dilation for w in conv.windows]
    convolve = getattr(functional, f"conv{len(conv.windows)}d")
    return convolve(padded, kernel, None, strides, 0, dilations, groups or conv.groups)


def _as_matrix(conv: Conv, inputs: tuple[int, ...], outputs: tuple[int, ...], dims: int) -> Conv:
    """`conv`, from maps of shape `inputs` to `outputs`, as a grouped matrix with `dims` axes of length 1."""
    refuse_transposed(conv)
    pixels, taps = math.prod(inputs[1:]), math.prod(conv.kernel_size)

    def weights() -> Weights:
        kernel, bias = conv.weights()
        reach = kernel.new_ones(1, 1, 1)  # 1 where a tap carries an input pixel to an output pixel
        if conv.windows:
            one_pixel = torch.eye(pixels).to(kernel).reshape(pixels, 1, *inputs[1:])
            one_tap = torch.eye(taps).to(kernel).reshape(taps, 1, *conv.kernel_size)
            reach = _convolve(one_pixel, one_tap, conv, groups=1).flatten(2)
        matrix = torch.einsum("oit,ptq->oqip", kernel.reshape(*kernel.shape[:2], taps), reach)
        spread = None if bias is None else bias.repeat_interleave(reach.shape[2])
        return matrix.reshape(math.prod(outputs), -1, *[1] * dims), spread

    return Conv(math.prod(inputs), math.prod(outputs), conv.groups, (Window(),) * dims, weights, conv.shifts)
