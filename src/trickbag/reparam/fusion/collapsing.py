"""Collapse the linear stretch that ends at a node, if the result is cheaper.

The stretch is read as a sum of terms. Each term can be followed upstream through a chain of maps, and terms
whose chains reach the same tensor can be added into one map. A plain series is a sum of one term.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch.fx import Node

from .affine import Affine, Conv, NotExact, Scale, add, compose, is_identity, is_layer, is_norm
from .costs import SLOWER, cost, node_cost
from .nodes import (
    apply_step,
    check_length,
    erase_unused,
    facts,
    insert,
    is_private,
    joined_names,
    operand,
    replace_node,
    set_step,
)
from .report import Reasons


@dataclass(frozen=True, eq=False)
class Route:
    """One way to compute a term: `step` applied to `source`, which makes the nodes `replaced` needless."""

    source: Node
    step: Affine
    replaced: tuple[Node, ...]
    scales: tuple[Node, ...] = ()  # nodes outside the sum whose scale `step` includes

    def net_cost(self, shape: tuple[int, ...]) -> float:
        if isinstance(self.step, Conv) and not self.step.is_layer:
            return math.inf  # pooling alone stays pooling
        return cost(self.step, shape) - sum(map(node_cost, self.replaced))


def collapse(root: Node, reasons: Reasons) -> bool:
    """Replace the stretch that ends at `root` by its cheapest exact form. Returns whether it changed."""
    if facts(root).step is None and not facts(root).signs:
        return False
    shape = facts(root).shape
    joints: list[Node] = []  # the sums, and the scales between them
    terms = [list(_routes(term, root, reasons)) for term in _terms(Route(root, Scale.by(1), ()), root, joints)]
    # Of routes that cost the same, the longest.
    plan = [min(reversed(routes), key=lambda route: route.net_cost(shape)) for routes in terms]
    parallel = _best_parallel_merge(terms, plan, shape, reasons)
    if parallel:
        plan = [_sum(list(parallel.values())), *(route for at, route in enumerate(plan) if at not in parallel)]

    new_cost = sum(route.net_cost(shape) for route in plan) + (len(plan) - 1) * cost(None, shape)
    # A stretch that is the identity stays, as its result must not share memory with its source.
    if new_cost >= sum(map(node_cost, joints)) or (len(plan) == 1 and is_identity(plan[0].step)):
        for route in terms[0]:
            if len(terms) == 1 and sum(is_layer(facts(node).step) for node in route.replaced) == 2:
                reasons.note(route.replaced, SLOWER)
        return False
    _check_remainders(list(parallel.values()), root)
    _rebuild(root, plan)
    return True


def fold_into_readers(node: Node, reasons: Reasons) -> bool:
    """Fold a map that several layers read into each of them."""
    step, users = facts(node).step, list(node.users)
    if step is None or len(users) < 2 or facts(node).overwritten:
        return False
    outers = [outer for user in users if is_layer(outer := facts(user).step)]
    if len(outers) < len(users):
        return False
    try:
        merged = {user: compose(outer, step) for user, outer in zip(users, outers, strict=True)}
    except NotExact as cause:
        reasons.note([node, *users], str(cause))
        return False
    if sum(cost(new, facts(user).shape) - node_cost(user) for user, new in merged.items()) >= node_cost(node):
        return False
    for user, new in merged.items():
        set_step(user, new, operand(node), [node, user])
    erase_unused([node])
    return True


def _is_open(node: Node, root: Node) -> bool:
    """Whether the stretch that ends at `root` may take this node in."""
    return node is root or is_private(node)


def _terms(term: Route, root: Node, joints: list[Node]) -> Iterator[Route]:
    """Split `term` at the sums beneath it, carrying scales inwards. Adds the nodes passed to `joints`."""
    node, scale, passed = term.source, term.step, []
    while isinstance(step := facts(node).step, Scale) and _is_open(node, root):
        try:
            scale = compose(scale, step)
        except NotExact:
            break
        passed.append(node)
        node = operand(node)
    if not (facts(node).signs and _is_open(node, root)):
        yield term
        return
    assert isinstance(scale, Scale)
    joints += [*passed, node]
    for part, sign in zip(node.args, facts(node).signs, strict=True):
        assert isinstance(part, Node)
        signed = compose(scale, Scale.by(sign))
        yield from _terms(Route(part, signed, (), (*term.scales, *passed)), root, joints)
        scale = replace(scale, shift=None)  # added once, with the first part


def _routes(route: Route, root: Node, reasons: Reasons) -> Iterator[Route]:
    """The term as it is, then with one more map of its chain taken in each time."""
    yield route
    while (step := facts(node := route.source).step) is not None:
        if not _is_open(node, root):
            if route.replaced and _is_norm_and_layer(step, route.step):
                reasons.note([node, route.replaced[-1]], "the first one's output is also used elsewhere")
            return
        try:
            merged = compose(route.step, step)
        except NotExact as cause:
            reasons.note([node, *route.replaced[-1:], *route.scales], str(cause))
            return
        route = Route(operand(node), merged, (*route.replaced, node), route.scales)
        yield route


def _is_norm_and_layer(*steps: Affine) -> bool:
    return any(map(is_layer, steps)) and any(map(is_norm, steps))


def _sum(routes: list[Route]) -> Route:
    replaced = tuple(node for route in routes for node in route.replaced)
    scales = tuple(node for route in routes for node in route.scales)
    return Route(routes[0].source, add([route.step for route in routes]), replaced, scales)


def _best_parallel_merge(
    terms: list[list[Route]], alone: list[Route], shape: tuple[int, ...], reasons: Reasons
) -> dict[int, Route]:
    """The terms, by position, that save most when added into one map, and the route that each takes."""
    by_source: dict[Node, dict[int, Route]] = {}
    for at, routes in enumerate(terms):
        for route in routes:
            by_source.setdefault(route.source, {})[at] = route

    def saving(group: dict[int, Route]) -> float:
        if len(group) < 2:
            return 0
        apart = sum(alone[at].net_cost(shape) for at in group) + (len(group) - 1) * cost(None, shape)
        try:
            saved, reason = apart - _sum(list(group.values())).net_cost(shape), SLOWER
        except NotExact as cause:
            saved, reason = -math.inf, str(cause)
        if saved <= 0 and any(is_layer(route.step) for route in group.values()):
            nodes = [node for route in group.values() for node in route.replaced]
            reasons.note(nodes, f"parallel branches, but {reason}")
        return saved

    def grown_from(first: int, group: dict[int, Route]) -> dict[int, Route]:
        grown = {first: group[first]}
        for at, route in group.items():
            grown = max(grown, grown | {at: route}, key=saving)
        return grown

    candidates: list[dict[int, Route]] = [{}]
    for group in by_source.values():
        candidates.append(group)
        if len(group) > 2:  # one branch that does not fit must not stop the rest
            candidates += [grown_from(first, group) for first in group]
    return max(candidates, key=saving)


def _check_remainders(routes: list[Route], root: Node) -> None:
    """Strided branches with unlike windows give outputs of one size for some input sizes only."""
    convs = [route.step for route in routes if isinstance(route.step, Conv)]
    if not convs:
        return
    for axis in range(convs[0].axis + 1, 0):
        if len({conv.windows[axis].growth for conv in convs}) > 1:
            cause = f"the branches of {facts(root).names[0]} line up at some sizes only"
            check_length(root, routes[0].source, axis, cause, modulo=convs[0].windows[axis].stride)


def _rebuild(root: Node, plan: list[Route]) -> None:
    parts = []
    for route in plan:
        if is_identity(route.step):
            parts.append(route.source)
        elif len(route.replaced) == 1 and route.step is facts(route.replaced[0]).step:
            parts.append(route.replaced[0])
        else:
            names = joined_names(sorted({*route.replaced, *route.scales})) or facts(root).names
            parts.append(insert(root, apply_step, (route.source,), root, names=names, step=route.step, is_merged=True))
    result = parts[0]
    for part in parts[1:]:
        result = insert(root, operator.add, (result, part), root, names=facts(root).names, signs=(1, 1))
    replace_node(root, result)
