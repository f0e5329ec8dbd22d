"""What `fuse` merged, and what it left and why."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch.fx import Node

from .nodes import joined_names


@dataclass(frozen=True)
class Merge:
    """One layer of the fused model, and the original's modules that it replaces."""

    layer: str
    parts: tuple[str, ...]


@dataclass(frozen=True)
class Left:
    """Modules of the original that stay as they were."""

    parts: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class FusionReport:
    merged: tuple[Merge, ...]
    left: tuple[Left, ...]
    size_conditions: tuple[str, ...]  # why inputs of some other sizes or types may run unfused; mostly empty
    relative_error: float  # against the original, as a share of its largest output

    def __str__(self) -> str:
        return "\n".join(
            [
                f"{len(self.merged)} merged, {len(self.left)} left, relative error {self.relative_error:.1e}",
                *(f"merged {', '.join(merge.parts)} -> {merge.layer}" for merge in self.merged),
                *(f"left {', '.join(left.parts)}: {left.reason}" for left in self.left),
                *(f"other sizes or types may run unfused: {cause}" for cause in self.size_conditions),
            ]
        )


class Reasons:
    """Collects why nodes were not merged. The first reason given for a set of nodes stands."""

    def __init__(self) -> None:
        self._by_nodes: dict[frozenset[Node], Left] = {}

    def note(self, nodes: Iterable[Node], reason: str) -> None:
        ordered = sorted(nodes)
        self._by_nodes.setdefault(frozenset(ordered), Left(joined_names(ordered), reason))

    def mentions(self, node: Node) -> bool:
        return any(node in nodes for nodes in self._by_nodes)

    def entries(self) -> tuple[Left, ...]:
        return tuple(dict.fromkeys(self._by_nodes.values()))
