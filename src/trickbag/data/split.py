"""The automatic validation split: stratified, without a seed, and decided by image content."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np

# Images that must fall on one side, as (label, count) pairs.
_Unit = tuple[tuple[str, int], ...]


_Key = TypeVar("_Key", str, tuple[int, str])


class DisjointSets(Generic[_Key]):
    """Union-find. A set's root is its least member."""

    def __init__(self) -> None:
        self._parent: dict[_Key, _Key] = {}

    def root(self, key: _Key) -> _Key:
        while (above := self._parent.get(key, key)) != key:
            self._parent[key] = self._parent.get(above, above)
            key = self._parent[key]
        return key

    def join(self, one: _Key, other: _Key) -> None:
        if one != other:
            first, second = sorted((self.root(one), self.root(other)))
            self._parent[second] = first


def hold_out(
    labels: Sequence[str], digests: Sequence[bytes], groups: Sequence[str | None], fraction: float
) -> list[bool]:
    """Which samples to validate on: about `fraction` of each class.

    Equal digests and equal groups stay together. Every class keeps training images, and gets validation
    images if it can spare any. Samples are taken in digest order, so added files move few others.
    """
    if fraction <= 0:
        return [False] * len(labels)
    # Units are numbered in the order of their keys, of which eight bytes are enough to tell them apart.
    prefixes = np.fromiter(unit_keys(digests, groups), "S8", len(labels)).view(">u8")
    keys = np.unique(prefixes, return_inverse=True)[1]
    choice = _Choice(_units(keys, labels), Counter(labels), fraction)
    choice.take_what_fits()
    choice.move_closer()
    choice.cover_every_class()
    choice.move_closer()
    return np.frombuffer(choice.held, dtype=bool)[keys].tolist()


def unit_keys(digests: Sequence[bytes], groups: Sequence[str | None]) -> Iterable[bytes]:
    """For each sample, a key shared by all that its digest and group link it to, and by no other."""
    if groups.count(None) == len(groups):
        return digests
    sets: DisjointSets[str] = DisjointSets()
    group_of: dict[bytes, str] = {}
    for digest, group in zip(digests, groups, strict=True):
        if group is not None:
            sets.join(group, group_of.setdefault(digest, group))
    # A group is ranked by a digest of its name, which stays the same when images join it.
    key_of = {group: hashlib.sha256(ascii(sets.root(group)).encode()).digest() for group in set(group_of.values())}
    return (key_of[group_of[digest]] if digest in group_of else digest for digest in digests)


def _units(keys: np.ndarray, labels: Sequence[str]) -> list[_Unit]:
    """The units in key order. Most are single images, which share one tuple per class."""
    single = {label: ((label, 1),) for label in set(labels)}
    sizes = np.bincount(keys)
    places = np.empty(len(sizes), np.int64)
    places[keys] = np.arange(len(keys))
    units: list[_Unit] = [single[label] for label in np.array(labels, dtype=object)[places]]
    several: dict[int, Counter[str]] = defaultdict(Counter)
    for place in np.flatnonzero(sizes[keys] > 1).tolist():
        several[keys[place]][labels[place]] += 1
    for key, counts in several.items():
        units[key] = tuple(sorted(counts.items()))
    return units


class _Choice:
    """The units held out so far, and the steps that improve on them."""

    def __init__(self, units: list[_Unit], sizes: Counter[str], fraction: float) -> None:
        self.held = bytearray(len(units))
        self._units = units
        self._sizes = sizes
        self._wanted = {label: min(max(round(fraction * size), 1), size - 1) for label, size in sizes.items()}
        self._taken = dict.fromkeys(sizes, 0)

    def take_what_fits(self) -> None:
        for key, unit in enumerate(self._units):
            for label, count in unit:
                if self._taken[label] + count > self._wanted[label]:
                    break
            else:
                self._move(key)

    def move_closer(self) -> None:
        """Move units either way, most useful first, while that brings classes nearer their share."""
        off = {label for label, wanted in self._wanted.items() if self._taken[label] != wanted}
        if not off:
            return
        keys = [key for key, unit in enumerate(self._units) if any(label in off for label, _ in unit)]
        for key in sorted((key for key in keys if self._cost(key) < 0), key=self._cost):
            if self._cost(key) < 0 and not self._empties_a_side(key):
                self._move(key)

    def cover_every_class(self) -> None:
        """Give each class without validation images its least harmful unit."""
        if all(self._taken.values()):
            return
        keys_of: dict[str, list[int]] = defaultdict(list)
        for key, unit in enumerate(self._units):
            for label, _ in unit:
                keys_of[label].append(key)
        for label in sorted(keys_of, key=lambda label: (len(keys_of[label]), label)):
            if not self._taken[label] and len(keys_of[label]) > 1:
                for key in sorted(keys_of[label], key=self._cost):
                    if self._force(key, keys_of):
                        break

    def _force(self, key: int, keys_of: dict[str, list[int]]) -> bool:
        """Hold `key` out, giving back other units of the classes that this leaves without training images."""
        moved = [key]
        self._move(key)
        for label, _ in self._units[key]:
            if self._taken[label] == self._sizes[label]:
                spare = (other for other in keys_of[label] if other != key and not self._empties_a_side(other))
                returned = next(spare, None)
                if returned is None:
                    for undone in moved:
                        self._move(undone)
                    return False
                self._move(returned)
                moved.append(returned)
        return True

    def _changes(self, key: int) -> list[tuple[str, int]]:
        sign = -1 if self.held[key] else 1
        return [(label, sign * count) for label, count in self._units[key]]

    def _move(self, key: int) -> None:
        for label, change in self._changes(key):
            self._taken[label] += change
        self.held[key] ^= 1

    def _cost(self, key: int) -> float:
        """How moving the unit would change the classes' squared distance from their shares."""
        return sum(
            change * (change + 2 * (self._taken[label] - self._wanted[label])) / self._sizes[label]
            for label, change in self._changes(key)
        )

    def _empties_a_side(self, key: int) -> bool:
        return any(self._taken[label] + change in (0, self._sizes[label]) for label, change in self._changes(key))
