"""In-place operations: take them out of the graph so that nodes may move, and put them back afterwards."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from .affine import is_layer, is_norm
from .nodes import LAYER_CALLS, erase_unused, facts, insert, is_private, op_name, operand, readers, replace_node


def remove_writes(graph: Graph) -> None:
    """Rewrite each write that no alias can observe as a plain call, and flag the values of the others."""
    sharing: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        sharing[facts(node).memory or node].append(node)
    for aliases in sharing.values():
        _remove_writes_to(aliases)

    for node in graph.nodes:
        # A merged layer may lay its output out differently, which `view` would refuse.
        if node.op == "call_method" and node.target == "view" and not facts(node).overwritten:
            same_type = facts(node).dtype == facts(node.all_input_nodes[0]).dtype
            if same_type and "size" not in node.kwargs:
                node.target = "reshape"
    erase_unused(graph.nodes)


def restore_writes(graph: Graph) -> None:
    """Work in place again wherever the original did and the argument is still a fresh, private tensor."""
    for node in graph.nodes:
        if node.target is _snapshot:
            _drop_snapshot(node)
    for node in graph.nodes:
        known = facts(node)
        if known.in_place_form is None or known.is_merged or not isinstance(source := node.args[0], Node):
            continue
        step = facts(source).step
        is_fresh = is_norm(step) or is_layer(step) or facts(source).signs
        if is_fresh and is_private(source, sizes_matter=False):
            node.target, node.kwargs = known.in_place_form


def protect_inputs(graph: Graph) -> None:
    """Write to copies of the inputs, so that they can be used again if the graph gives up halfway."""
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for node in graph.find_nodes(op="placeholder"):
        if facts(node).overwritten:
            users, copy = list(node.users), insert(first_call, torch.clone, (node,), node)
            for user in users:
                user.replace_input_with(node, copy)


def _remove_writes_to(aliases: list[Node]) -> None:
    """`aliases` are the nodes that share one memory, in order. Nodes compare by their place in the graph."""
    writes = [node for node in aliases if facts(node).writes]
    for write in writes:
        earlier = aliases[: aliases.index(write)]
        is_observed = any(user > write for node in earlier for user in readers(node))
        if is_observed or not _make_pure(write):
            break
        aliases = aliases[len(earlier) :]  # they now lie in the memory of the call's result
    else:
        return
    for node in aliases:
        facts(node).overwritten = True
        for user in list(node.users):
            if user <= writes[-1]:
                _protect_read(user, node)


def _snapshot(source: torch.Tensor) -> None:
    """Marks, until merging is over, where a layer read a tensor that is changed later. Never called."""


def _protect_read(reader: Node, source: Node) -> None:
    if op_name(reader) in ("batch_norm", *LAYER_CALLS):
        copy = insert(reader, _snapshot, (source,), source)
        reader.replace_input_with(source, copy)
    else:
        facts(reader).reads_overwritten = True


def _drop_snapshot(snapshot: Node) -> None:
    """Copy the tensor only if merging has moved its reader past a write."""
    last, node = max(snapshot.users), snapshot
    while node is not last and not facts(node).writes:
        node = node.next
    if node is last:
        replace_node(snapshot, operand(snapshot))
    else:
        snapshot.target = torch.clone


def _make_pure(node: Node) -> bool:
    known, name = facts(node), op_name(node)
    types = {facts(source).dtype for source in node.all_input_nodes} - {None, torch.bool}
    if not node.args or known.writes is not node.args[0] or types != {known.dtype}:
        return False
    original: tuple[Any, dict[str, Any]] = (node.target, dict(node.kwargs))
    owner = torch.Tensor if node.op == "call_method" else torch
    if node.kwargs.get("inplace"):
        node.update_kwarg("inplace", False)
    elif name.endswith("_") and callable(twin := getattr(owner, name[:-1], None)):
        node.target = name[:-1] if node.op == "call_method" else twin
    else:
        return False
    known.writes, known.has_effect, known.in_place_form = None, False, original
    return True
