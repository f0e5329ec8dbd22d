"""From an index to cached training, validation and test images that share no picture."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from ..console import counted, note
from ..deadline import Deadline
from ..errors import InputError, some_of
from ..tasks import outputs_class
from .cache.build import cached
from .cache.store import ImageStore
from .copies import find_copies
from .deep import shared_levels
from .digests import Digests
from .index import Index, Sample
from .preprocess import Preprocess
from .split import hold_out, unit_keys

_NAMED_AT_MOST = 20

StoredSplit = Callable[[Sample, bytes], str | None]
"""From an image and its digest to the split that it was in, if any."""


@dataclass(frozen=True)
class Split:
    samples: list[Sample]
    store: ImageStore
    rows: np.ndarray  # Each sample's image in the store.

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def digests(self) -> Digests:
        return self.store.digests[self.rows]

    def labels(self, classes: Sequence[str]) -> np.ndarray:
        numbers = {name: number for number, name in enumerate(classes)}
        return np.fromiter((numbers[sample.label] for sample in self.samples), np.int64, len(self))

    def where(self, keep: Sequence[bool] | np.ndarray) -> "Split":
        marks = np.asarray(keep, dtype=bool)
        return Split(list(compress(self.samples, marks.tolist())), self.store, self.rows[np.flatnonzero(marks)])

    def take(self, part: slice) -> "Split":
        return Split(self.samples[part], self.store, self.rows[part])

    def views(self) -> Iterator[np.ndarray]:
        """The cached images. A *view* is an image after the preprocessing of evaluation."""
        return self.store.images(self.rows)


@dataclass(frozen=True)
class Dataset:
    classes: list[str]
    preprocess: Preprocess
    train: Split
    val: Split
    test: Split
    unreadable: list[str]  # One message a file.
    leaked: list[str]  # Training files left out because validation or test has the same picture.


def training_pool(index: Index) -> list[Sample]:
    return [sample for sample in index.samples if sample.split in (None, "train")]


def has_validation(index: Index) -> bool:
    return any(sample.split == "val" for sample in index.samples)


def training_classes(index: Index) -> list[str]:
    """The one class list. Every split is mapped to it by name."""
    if not (pool := training_pool(index)):
        raise InputError(f"{index.root} has no training images, only validation or test images. Add a train split.")
    classes = {label for sample in pool for label in sample.labels}
    if strangers := [name for name in index.classes if name not in classes]:
        splits = sorted({str(sample.split) for sample in index.samples if not classes.issuperset(sample.labels)})
        raise InputError(
            f"Found in {' and '.join(splits)} but not in train: the class {some_of(strangers)}. "
            "Add training images for it, correct its name or remove it."
        )
    if len(classes) < (outputs := outputs_class(index.task)).min_classes:
        raise InputError(
            f"{index.root} has only one class, {index.classes[0]}. A {outputs.model_noun} needs at least two."
        )
    return index.classes


def prepare(
    index: Index,
    preprocess: Preprocess,
    zoom: float,
    val_fraction: float | None,
    deadline: Deadline | None = None,
    is_known: Callable[[bytes], bool] = lambda _: False,
    stored_split: StoredSplit | None = None,
    near_copies: bool = True,
) -> Dataset:
    """Decode everything. With `val_fraction`, validation images are held out of the training images.

    `is_known` tells from a digest whether the run's starting weights or its teacher were trained on a picture.
    A resumed run keeps its `stored_split`. Without `near_copies`, only identical images count as one picture.
    """
    classes = training_classes(index)
    pool, preprocess = _read_on_one_scale(training_pool(index), preprocess, zoom, deadline)
    given = ([sample for sample in index.samples if sample.split == name] for name in ("val", "test"))
    val, test = (read_split(some, preprocess, None, "Caching scored images", deadline) for some in given)
    unreadable = [message for split in (pool, val, test) for message in split.store.unreadable.values()]
    report_unreadable(unreadable)

    pictures = _duplicate_ids([pool, val, test], near_copies)
    scored_pictures = set(pictures[len(pool) :])
    scored_groups = {sample.group for sample in (*val.samples, *test.samples)} - {None}
    is_copy = np.array([picture in scored_pictures for picture in pictures[: len(pool)]], dtype=bool)
    is_leak = is_copy | np.array([sample.group in scored_groups for sample in pool.samples], dtype=bool)
    stored = np.array(list(map(stored_split, pool.samples, pool.digests)) if stored_split else [None] * len(pool))
    is_leak &= (stored != "train") & (stored != "val")
    _report_leaks(pool, is_leak & is_copy, is_leak & ~is_copy)
    train = pool.where(~is_leak)
    if lost := sorted({*classes} - {label for sample in train.samples for label in sample.labels}):
        raise InputError(
            f"No training image is left for the class {some_of(lost)}: "
            "each is unreadable or also in val or test. Add images of its own."
        )

    if val_fraction:
        kept = np.flatnonzero(~is_leak)
        held = stored[kept] == "val" if stored_split else _held_out(train, pictures[kept], val_fraction, is_known)
        val, train = as_views(train.where(held), preprocess, zoom, deadline), train.where(~held)
    if not len(val):
        raise InputError(
            "No image is left to validate on. Give a class at least two different images, or a val split with "
            "readable images. Groups need to be two or more; --group-column none sets them aside."
        )
    leaked = [sample.path for sample in pool.where(is_leak).samples]
    return Dataset(classes, preprocess, train, val, test, unreadable, leaked)


def as_views(sources: Split, preprocess: Preprocess, zoom: float, deadline: Deadline | None = None) -> Split:
    """Training images as prediction sees them. Without crops they are mostly cached that way already."""
    if zoom == 1 and (sources.store.shapes[sources.rows] == preprocess.size).all():
        return sources
    return read_split(sources.samples, preprocess, None, "Caching val images", deadline)


def _duplicate_ids(splits: list[Split], near_copies: bool) -> Digests:
    """For each image of the splits in turn, a digest that it shares with its copies."""
    digests = Digests(np.concatenate([split.digests.array for split in splits]))
    if not near_copies:
        return digests
    samples = [sample for split in splits for sample in split.samples]
    parts = [
        split.store.thumbnails if len(split) == len(split.store.shapes) else split.store.thumbnails[split.rows]
        for split in splits
        if len(split)
    ]
    thumbnails = parts[0] if len(parts) == 1 else np.concatenate(parts or [splits[0].store.thumbnails])
    return digests[find_copies(samples, digests.array, thumbnails)]


def _report_leaks(pool: Split, is_copy: np.ndarray, shares_a_group: np.ndarray) -> None:
    groups = sorted({str(sample.group) for sample in pool.where(shares_a_group).samples})
    if shares_a_group.sum() > len(pool) / 2:
        raise InputError(
            f"Most training images share a group with val or test ({some_of(groups, 3)}), so the score would be too "
            "high. Remove the split, and trickbag holds out whole groups; or add --group-column none to keep it."
        )
    for marks, reason in ((is_copy, "also in val or test"), (shares_a_group, "of a group that is in val or test")):
        if paths := [sample.path for sample in pool.where(marks).samples]:
            note(f"Left out {len(paths):,} of the training images, as {reason}: {some_of(paths, 3)}")


def _read_on_one_scale(
    samples: list[Sample], preprocess: Preprocess, zoom: float, deadline: Deadline | None
) -> tuple[Split, Preprocess]:
    """All images of more than 8 bits share one intensity range, so that a dark one stays darker than a bright one."""
    pool = read_split(samples, preprocess, zoom, "Caching training images", deadline)
    if not pool.store.levels:
        return pool, preprocess
    used = [preprocess.levels] if preprocess.levels else list(pool.store.levels)
    lows, highs = zip(shared_levels(pool.store.levels), *filter(None, [preprocess.levels]), strict=True)
    preprocess = replace(preprocess, levels=(min(lows), max(highs)))
    if used != [preprocess.levels]:
        del pool  # Its entry may now make room for the next.
        pool = read_split(samples, preprocess, zoom, "Caching images again, on one brightness scale", deadline)
    return pool, preprocess


def _held_out(pool: Split, pictures: Digests, fraction: float, is_known: Callable[[bytes], bool]) -> np.ndarray:
    groups, digests = [sample.group for sample in pool.samples], pool.digests
    labels = [sample.label for sample in pool.samples]
    held = np.array(hold_out(labels, pictures, groups, fraction))
    # Added files move the split's edge a little, onto pictures that an earlier run has learnt. Those go back to
    # training, unless they are most of a class's share: a score on the few others would say nothing.
    # Groups and copies are held out whole, so only the held pictures matter.
    units = list(compress(unit_keys(pictures, groups), held))
    known = set(compress(units, map(is_known, digests[held])))
    unseen = held.copy()
    unseen[held] = [unit not in known for unit in units]
    planned, left = Counter(compress(labels, held)), Counter(compress(labels, unseen))
    if planned == left or any(left[label] < count / 2 for label, count in planned.items()):
        return held
    note(f"Holding out {planned.total() - left.total():,} fewer images, which the start or the teacher has learnt.")
    return unseen


def report_unreadable(messages: Sequence[str]) -> None:
    if messages:
        note(f"Left out {counted(len(messages), 'unreadable file')}:")
        for message in messages[:_NAMED_AT_MOST]:
            note(f"  {message}")
        if len(messages) > _NAMED_AT_MOST:
            note(f"  and {len(messages) - _NAMED_AT_MOST:,} more")


def read_split(
    samples: list[Sample], preprocess: Preprocess, zoom: float | None, title: str, deadline: Deadline | None = None
) -> Split:
    store = cached([sample.image for sample in samples], preprocess, zoom, title, deadline)
    return Split(samples, store, np.arange(len(samples))).where(store.shapes[:, 0] > 0)
