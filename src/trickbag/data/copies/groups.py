"""Sort images into groups that show one picture."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from ..cache.catalog import cached_json
from ..cache.entries import entry_for
from ..index import Sample
from .candidates import candidate_pairs
from .matching import matches

_MIRRORED_BY_MISTAKE = 0.02  # At most, as a share of the images.


def equal_groups(keys: Iterable[Hashable]) -> list[list[int]]:
    """The places of each key that occurs more than once."""
    first: dict[Hashable, int] = {}
    later = defaultdict(list)
    for place, key in enumerate(keys):
        if (leader := first.setdefault(key, place)) != place:
            later[leader].append(place)
    return [[leader, *others] for leader, others in sorted(later.items())]


def find_copies(samples: Sequence[Sample], digests: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """For each image, the place of the one that leads its group of copies; its own if it has none.

    The groups depend on the pictures and their labels, and not on their names or order. They are kept in the cache.
    """
    # One of each set of identical images stands for all, however many they are. Eight bytes tell digests apart.
    keys, rows, distinct = np.unique(digests.view(">u8")[::2], return_index=True, return_inverse=True)
    labels = "\n".join(samples[row].signature for row in rows.tolist())
    key = hashlib.sha256(keys.tobytes() + labels.encode(errors="surrogatepass")).hexdigest()

    def search() -> list[list[int]]:
        leaders = _leaders(samples, thumbnails, rows)[rows]
        followers = np.flatnonzero(leaders != rows)
        return [followers.tolist(), distinct[leaders[followers]].tolist()]

    followers, leaders = cached_json(entry_for([], "copies", key), search) if len(rows) > 1 else ([], [])
    rows[followers] = rows[leaders]
    return rows[distinct]


def _plausible(samples: Sequence[Sample], pairs: np.ndarray) -> np.ndarray:
    """Where many pictures are mirrored into another class, as left and right hands are, these are no copies."""
    both = [(samples[first], samples[second]) for first, second, _ in pairs.tolist()]
    is_kept = np.array([one.may_copy(other) for one, other in both], dtype=bool)
    changes_label = np.array([one.label != other.label for one, other in both], dtype=bool) & (pairs[:, 2] == 1)
    mirroring_matters = changes_label.sum() > _MIRRORED_BY_MISTAKE * len(samples)
    return pairs[is_kept & ~(changes_label & mirroring_matters)]


def _leaders(samples: Sequence[Sample], thumbnails: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A picture joins a leader that it matches itself, so small differences do not add up along a chain.

    The search gives each picture only a few neighbours, so a large group comes in pieces, whose leaders meet in the
    next round.
    """
    leaders, rank = np.arange(len(samples)), np.zeros(len(samples), np.int64)
    rank[rows] = np.arange(len(rows))
    while len(rows) > 1:
        pairs = _plausible(samples, candidate_pairs(thumbnails, rows))
        neighbours = defaultdict(set)
        for first, second, _ in pairs[matches(lambda row: samples[row].image, pairs)].tolist():
            neighbours[first].add(second)
            neighbours[second].add(first)
        free, remaining = set(neighbours), []
        for row in sorted(neighbours, key=lambda row: (-len(neighbours[row]), rank[row])):
            if row in free:
                members = (neighbours[row] & free) | {row}
                leaders[list(members)] = row
                free -= members
                remaining.append(row)
        leaders = leaders[leaders]
        rows = np.array(remaining, dtype=np.int64)
    return leaders
