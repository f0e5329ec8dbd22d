"""Fold a scale into a layer from which reshapes, transpositions, pools or a concatenation separate it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from torch.fx import Node

from .affine import NotExact, Scale, compose, is_identity, is_layer
from .axes import all_axes, axis_order, from_end, listed_arguments, spatial_dims
from .nodes import (
    RESHAPES,
    check_length,
    facts,
    is_constant,
    is_private,
    op_name,
    operand,
    readers,
    replace_node,
    set_step,
)
from .report import Reasons

# Changes to the graph. They wait until the whole fold is known to be exact.
Edits = list[Callable[[], None]]


def fold_scale(node: Node, _: Reasons) -> bool:
    """Fold the scale at `node` into the layers before it, or else the one after. Returns whether it did."""
    scale = facts(node).step
    if not isinstance(scale, Scale) or is_identity(scale) or facts(node).overwritten:
        return False
    for plan, start in ((_fold_upstream, operand(node)), (_fold_downstream, node)):
        try:
            edits = plan(node, scale, start)
        except NotExact:
            continue
        for edit in edits:
            edit()
        replace_node(node, operand(node))
        return True
    return False


def _fold_upstream(origin: Node, scale: Scale, node: Node) -> Edits:
    path = []
    while is_private(node, sizes_matter=False) and _commutes(node, scale):
        path.append(node)
        node = operand(node)
    if not is_private(node, sizes_matter=False):
        raise NotExact
    if op_name(node) in ("cat", "concat") and not path:
        return _fold_into_pieces(origin, scale, node)
    layer = facts(node).step
    if not is_layer(layer):
        raise NotExact
    scale, edits = _carry(origin, scale, path, layer.axis, upstream=True)
    merged = compose(scale, layer)
    return [*edits, lambda: set_step(node, merged, operand(node), [node, origin])]


def _fold_downstream(origin: Node, scale: Scale, node: Node) -> Edits:
    path = []
    while is_private(node, sizes_matter=False) and _commutes(node := readers(node)[0], scale):
        path.append(node)
    layer = facts(node).step
    if not path or not is_layer(layer):
        raise NotExact
    scale, edits = _carry(origin, scale, path, layer.axis, upstream=False)
    merged = compose(layer, scale)
    return [*edits, lambda: set_step(node, merged, operand(node), [origin, node])]


def _fold_into_pieces(origin: Node, scale: Scale, cat: Node) -> Edits:
    pieces = cat.args[0] if cat.args else None
    axis = next(iter(listed_arguments(cat)), 0)
    if not isinstance(pieces, tuple | list) or len(set(pieces)) < len(pieces) or not isinstance(axis, int):
        raise NotExact
    edits, start, axis = [], 0, from_end(axis, cat)
    for piece in pieces:
        assert isinstance(piece, Node)
        length = facts(piece).shape[axis]
        share = scale.select(slice(start, start + length), axis) if scale.axis == axis else scale
        edits += _fold_upstream(origin, share, piece)
        start += length
    return edits


def _is_max_pool(node: Node) -> bool:
    return op_name(node) in ("max_pool1d", "max_pool2d", "max_pool3d")


def _pooled_axes(node: Node) -> list[int] | None:
    """The axes, from the end, over which a node takes means or maxima."""
    name = op_name(node)
    if name.startswith("adaptive_avg_pool") or _is_max_pool(node):
        return list(range(-spatial_dims(node), 0))
    if name != "mean" or len(node.all_input_nodes) > 1:
        return None
    given = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
    axes = [axis for axis in (given if isinstance(given, tuple | list) else [given]) if isinstance(axis, int)]
    return [from_end(axis, operand(node)) for axis in axes] or None


def _commutes(node: Node, scale: Scale) -> bool:
    """Whether the scale can change places with this node, if its axis allows."""
    if _is_max_pool(node) and not (scale.factor >= 0).all():
        return False  # a negative factor would turn maxima into minima
    moves = op_name(node) in RESHAPES or axis_order(node) or _pooled_axes(node)
    source = node.args[0] if node.args else None
    return bool(moves) and isinstance(source, Node) and not is_constant(source) and not facts(node).reads_overwritten


def _carry(origin: Node, scale: Scale, path: list[Node], axis: int, upstream: bool) -> tuple[Scale, Edits]:
    """The scale as it acts at the far end of `path`, where a layer has its channels on `axis`."""
    edits: Edits = []
    for is_reshape, group in groupby(path, lambda node: op_name(node) in RESHAPES):
        nodes = list(group)
        if is_reshape and scale.axis is not None:
            wanted = axis if nodes[-1] is path[-1] else None
            scale = _through_reshapes(origin, scale, sorted(nodes), wanted, upstream, edits)
        elif not is_reshape:
            for node in nodes:
                scale = _through_move(scale, node, upstream)
    return scale, edits


def _through_move(scale: Scale, node: Node, upstream: bool) -> Scale:
    """The scale on the other side of a transposition or a pool."""
    if scale.axis is None:
        return scale
    before, pooled = all_axes(operand(node)), _pooled_axes(node) or []
    vanished = pooled if len(all_axes(node)) < len(before) else []
    sources = axis_order(node) or [own for own in before if own not in vanished]
    source_axis = sources[scale.axis] if upstream else scale.axis
    if source_axis in pooled:
        raise NotExact
    return replace(scale, axis=source_axis if upstream else sources.index(source_axis) - len(sources))


def _through_reshapes(
    origin: Node, scale: Scale, reshapes: list[Node], axis: int | None, upstream: bool, edits: Edits
) -> Scale:
    """The scale on the other side of reshapes in a row: along `axis`, or with None along the first axis that fits."""
    assert scale.axis is not None
    first, last = operand(reshapes[0]), reshapes[-1]
    near, far = (last, first) if upstream else (first, last)
    own_axis, shape = scale.axis, facts(far).shape
    channels, run = len(scale.factor), math.prod(facts(near).shape[own_axis:][1:])
    # In memory, a channel is a run of values that recurs. The far axis must never straddle two channels.
    for candidate in all_axes(far) if axis is None else [axis]:
        far_run = math.prod(shape[candidate:][1:])
        if run % far_run == 0 and shape[candidate] * far_run == channels * run:
            break
    else:
        raise NotExact
    # That holds at the example's sizes. It holds at all if each image's values stay together, in one row on each side.
    same_rows = -own_axis == len(facts(near).shape) - 1 and -candidate == len(shape) - 1
    if not (axis is not None and same_rows and all(map(_keeps_batch, reshapes))):
        ends = [(near, inner) for inner in range(own_axis + 1, 0)]
        ends += [(far, inner) for inner in range(candidate + (axis is not None), 0)]
        if any(inner not in facts(end).fixed for end, inner in ends):
            if far_run > 1 and run > 1:
                raise NotExact  # the model takes any size here, which is worth more than one fold
            cause = f"{facts(origin).names[0]} was folded across a reshape"
            edits.extend(partial(check_length, last.next, end, inner, cause) for end, inner in ends)
    return scale.select(torch.arange(shape[candidate], device="cpu") // (run // far_run), candidate)


def _keeps_batch(reshape: Node) -> bool:
    """Whether the first axis provably stays as it is."""
    name = op_name(reshape)
    if name == "flatten":
        start = reshape.args[1] if len(reshape.args) > 1 else reshape.kwargs.get("start_dim", 0)
        return isinstance(start, int) and start % len(facts(operand(reshape)).shape) > 0
    first = next(iter(listed_arguments(reshape)), None)
    if name == "reshape" and isinstance(first, Node):
        return op_name(first) == "size" and first.args[1:] == (0,)
    return name == "contiguous"
