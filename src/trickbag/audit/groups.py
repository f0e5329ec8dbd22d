"""Sort images into groups that show one picture."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np

from .candidates import candidate_pairs
from .matching import matches


def equal_groups(keys: Iterable[Hashable]) -> list[list[int]]:
    """The places of each key that occurs more than once."""
    first: dict[Hashable, int] = {}
    later = defaultdict(list)
    for place, key in enumerate(keys):
        if (leader := first.setdefault(key, place)) != place:
            later[leader].append(place)
    return [[leader, *others] for leader, others in sorted(later.items())]


def near_leaders(greys: np.ndarray, tints: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For every thumbnail, the one that leads its group. Only `rows` are compared.

    A picture joins a leader that it matches itself, so small differences do not add up along a chain. The search
    gives each picture only a few neighbours, so a large group comes in pieces, whose leaders meet in the next round.
    """
    leaders = np.arange(len(greys))
    while len(rows) > 1:
        pairs = candidate_pairs(greys[rows])
        pairs[:, :2] = rows[pairs[:, :2]]
        neighbours = defaultdict(set)
        for first, second, _ in pairs[matches(greys, tints, pairs)].tolist():
            neighbours[first].add(second)
            neighbours[second].add(first)
        free, remaining = set(neighbours), []
        for row in sorted(neighbours, key=lambda row: (-len(neighbours[row]), row)):
            if row in free:
                members = (neighbours[row] & free) | {row}
                leaders[list(members)] = row
                free -= members
                remaining.append(row)
        leaders = leaders[leaders]
        rows = np.sort(np.array(remaining, dtype=np.int64))
    return leaders
