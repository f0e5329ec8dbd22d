"""What the passes know about a node of the traced graph, and the edits that they share."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .affine import Affine

RESHAPES = frozenset({"reshape", "view", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"})
LAYER_CALLS = frozenset({"linear", "conv1d", "conv2d", "conv3d"})


@dataclass
class Facts:
    """Kept in each node's `meta`. Shapes are those of the example input."""

    names: tuple[str, ...] = ()  # the original's modules that this node stands for
    shape: tuple[int, ...] = ()
    fixed: frozenset[int] = frozenset()  # axes, from the end, that have this length for every input
    dtype: torch.dtype | None = None  # None where the value is not a tensor
    device: torch.device | None = None
    constant: Tensor | None = None  # the value, if it does not depend on the input
    in_layer: bool = False  # called by a convolution or linear module, not by bare functional code
    has_effect: bool = False  # a check or a write, which runs even if nothing reads its result

    memory: Node | None = None  # the node that allocated the storage, if not this one
    writes: Node | None = None  # the argument that is changed in place
    overwritten: bool = False  # some other node changes this value in place
    reads_overwritten: bool = False  # an argument is changed after this node has read it
    in_place_form: tuple[Any, dict[str, Any]] | None = None  # the target and keywords that the original had

    step: Affine | None = None  # the map that this node applies to `operand(node)`
    signs: tuple[float, ...] = ()  # or the factors with which it sums its arguments
    is_merged: bool = False  # whether `step` stands for more than the call that was traced


def facts(node: Node) -> Facts:
    return node.meta.setdefault("facts", Facts())


def set_facts(node: Node, known: Facts) -> None:
    node.meta["facts"] = known


def op_name(node: Node) -> str:
    """The same name for `torch.add(x, y)`, `x.add(y)` and `x + y`."""
    if node.op not in ("call_function", "call_method"):
        return ""
    return str(getattr(node.target, "__name__", node.target)).removesuffix(".default")


def is_constant(node: Node) -> bool:
    return node.op == "get_attr"


def operands(node: Node) -> list[Node]:
    """The arguments that depend on the model's input."""
    return [source for source in node.all_input_nodes if not is_constant(source)]


def operand(node: Node) -> Node:
    return operands(node)[0]


def readers(node: Node) -> list[Node]:
    """The users of a node's values, as opposed to its size."""
    return [user for user in node.users if op_name(user) != "size"]


def is_private(node: Node, sizes_matter: bool = True) -> bool:
    """Whether only one node ever sees this value, so that the two may be merged."""
    users = list(node.users) if sizes_matter else readers(node)
    if len(users) != 1 or facts(node).overwritten or node.op == "placeholder":
        return False
    return sum(argument is node for argument in users[0].args) <= 1


def joined_names(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for node in nodes for name in facts(node).names))


def apply_step(source: Tensor) -> None:
    """Marks a merged map in the graph, until that becomes a module. Never called."""


def expect(value: object, expected: object) -> None:
    """Marks a condition on a size or a type in the graph, until that becomes a module. Never called."""


def insert(before: Node, target: Callable[..., Any], args: tuple[Any, ...], like: Node, **known: Any) -> Node:
    """Add a call whose result has the shape and type of `like`, unless `known` says otherwise."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    model = facts(like)
    inherited = Facts(shape=model.shape, fixed=model.fixed, dtype=model.dtype, device=model.device)
    set_facts(node, replace(inherited, **known))
    return node


def set_step(node: Node, step: Affine, source: Node, parts: Iterable[Node]) -> None:
    """Make `node` apply a merged map, which stands for `parts`, to `source`."""
    known = facts(node)
    known.names, known.step, known.is_merged = joined_names(parts), step, True
    node.op, node.target, node.args, node.kwargs = "call_function", apply_step, (source,), {}


def add_check(graph: Graph, value: Node, expected: float | torch.dtype, cause: str) -> None:
    check = graph.call_function(expect, (value, expected))
    set_facts(check, Facts(names=(cause,), has_effect=True))


def check_length(before: Node, node: Node, axis: int, cause: str, modulo: int | None = None) -> None:
    """Have the fused model check that an axis is as long as in the example, outright or modulo a stride."""
    if axis in facts(node).fixed:
        return
    graph, expected = before.graph, facts(node).shape[axis]
    with graph.inserting_before(before):
        length = graph.call_method("size", (node, axis))
        if modulo:
            length, expected = graph.call_function(operator.mod, (length, modulo)), expected % modulo
        add_check(graph, length, expected, cause)


def erase_unused(nodes: Iterable[Node]) -> None:
    """Erase those of `nodes` that nothing needs, and whatever only they needed."""
    pending, erased = list(nodes), set()
    while pending:
        node = pending.pop()
        if node in erased or node.users or node.op in ("placeholder", "output") or facts(node).has_effect:
            continue
        pending += node.all_input_nodes
        erased.add(node)
        node.graph.erase_node(node)


def replace_node(old: Node, new: Node) -> None:
    facts(new).overwritten |= facts(old).overwritten
    old.replace_all_uses_with(new)
    erase_unused([old])
