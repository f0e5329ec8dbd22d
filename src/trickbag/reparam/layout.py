"""Fold a scale into a layer from which reshapes, transpositions, pools or a concatenation separate it."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch.fx import Node

from .affine import Conv, NotExact, Scale, compose
from .nodes import (
    RESHAPES,
    check_length,
    facts,
    is_private,
    op_name,
    operand,
    readers,
    replace_node,
    set_step,
)
from .sizes import axis_order, listed_arguments


def fold_scale(node: Node) -> bool:
    """Fold the scale at `node` into the layers before it, or else the one after. Returns whether it did."""
    scale = facts(node).step
    if not isinstance(scale, Scale) or scale.is_identity or facts(node).overwritten:
        return False
    for find in (_fold_upstream, _fold_downstream):
        try:
            edits = find(node, scale, operand(node) if find is _fold_upstream else node)
        except NotExact:
            continue
        for edit in edits:
            edit()
        replace_node(node, operand(node))
        return True
    return False


Edits = list[Callable[[], None]]


def _fold_upstream(origin: Node, scale: Scale, start: Node) -> Edits:
    path, node = [], start
    while is_private(node, sizes_matter=False) and _commutes(node, scale):
        path.append(node)
        node = operand(node)
    if not is_private(node, sizes_matter=False):
        raise NotExact
    if op_name(node) in ("cat", "concat") and not path:
        return _fold_into_pieces(origin, scale, node)
    layer = facts(node).step
    if not isinstance(layer, Conv) or not layer.is_layer:
        raise NotExact
    scale, edits = _carry(origin, scale, path, layer.axis, upstream=True)
    merged = compose(scale, layer)
    return [*edits, lambda: set_step(node, merged, operand(node), [node, origin])]


def _fold_downstream(origin: Node, scale: Scale, node: Node) -> Edits:
    path = []
    while is_private(node, sizes_matter=False) and _commutes(node := readers(node)[0], scale):
        path.append(node)
    layer = facts(node).step
    if not path or not isinstance(layer, Conv) or not layer.is_layer:
        raise NotExact
    scale, edits = _carry(origin, scale, path, layer.axis, upstream=False)
    merged = compose(layer, scale)
    return [*edits, lambda: set_step(node, merged, operand(node), [origin, node])]


def _fold_into_pieces(origin: Node, scale: Scale, cat: Node) -> Edits:
    pieces = cat.args[0] if cat.args else None
    axis = next(iter(listed_arguments(cat)), 0)
    rank = len(facts(cat).shape)
    if not isinstance(pieces, tuple | list) or len(set(pieces)) < len(pieces) or not isinstance(axis, int):
        raise NotExact
    edits, start, axis = [], 0, axis % rank - rank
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
        return list(range(-int(name[-2]), 0))
    if name != "mean" or len(node.all_input_nodes) > 1:
        return None
    rank = len(facts(operand(node)).shape)
    given = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
    axes = [axis for axis in (given if isinstance(given, tuple | list) else [given]) if isinstance(axis, int)]
    return [axis % rank - rank for axis in axes] or None


def _commutes(node: Node, scale: Scale) -> bool:
    """Whether the scale can change places with this node, if its axis allows."""
    if _is_max_pool(node) and not (scale.factor >= 0).all():
        return False  # a negative factor would turn maxima into minima
    moves = op_name(node) in RESHAPES or axis_order(node) or _pooled_axes(node)
    source = node.args[0] if node.args else None
    return bool(moves) and isinstance(source, Node) and source.op != "get_attr" and not facts(node).reads_overwritten


def _carry(origin: Node, scale: Scale, path: list[Node], axis: int, upstream: bool) -> tuple[Scale, Edits]:
    """The scale as it acts at the far end of `path`, where a layer has its channels on `axis`."""
    edits: Edits = []
    at = 0
    while at < len(path) and (own_axis := scale.axis) is not None:
        node, run = path[at], 1
        if op_name(node) in RESHAPES:
            while at + run < len(path) and op_name(path[at + run]) in RESHAPES:
                run += 1
            reshapes = sorted(path[at : at + run])
            last = axis if at + run == len(path) else None
            scale = _through_reshapes(origin, scale, reshapes, last, upstream, edits)
        else:
            scale = scale.select(slice(None), _moved_axis(node, own_axis, upstream))
        at += run
    return scale, edits


def _moved_axis(node: Node, axis: int, upstream: bool) -> int:
    """Where `axis` lies on the other side of a transposition or a mean."""
    rank = len(facts(operand(node)).shape)
    pooled = _pooled_axes(node) or []
    vanished = pooled if len(facts(node).shape) < rank else []
    sources = axis_order(node) or [own for own in range(-rank, 0) if own not in vanished]
    source_axis = sources[axis] if upstream else axis
    if source_axis in pooled:
        raise NotExact
    return source_axis if upstream else sources.index(axis) - len(sources)


def _through_reshapes(
    origin: Node, scale: Scale, reshapes: list[Node], axis: int | None, upstream: bool, edits: Edits
) -> Scale:
    assert scale.axis is not None
    first, last = operand(reshapes[0]), reshapes[-1]
    near, far = (last, first) if upstream else (first, last)
    own_axis, shape = scale.axis, facts(far).shape
    channels, run = len(scale.factor), math.prod(facts(near).shape[own_axis:][1:])
    # In memory, a channel is a run of values that recurs. The far axis must never straddle two channels.
    for candidate in range(-len(shape), 0) if axis is None else [axis]:
        far_run = math.prod(shape[candidate:][1:])
        if run % far_run == 0 and shape[candidate] * far_run == channels * run:
            break
    else:
        raise NotExact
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
