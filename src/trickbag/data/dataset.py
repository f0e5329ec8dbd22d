"""From an index to cached training, validation and test images that share no picture."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from ..console import note
from ..deadline import Deadline
from ..errors import InputError, some_of
from .cache import Store, cached
from .digests import Digests
from .index import Index, Sample
from .preprocess import Preprocess
from .split import hold_out

_NAMED_AT_MOST = 20


@dataclass(frozen=True)
class Split:
    samples: list[Sample]
    store: Store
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

    def views(self) -> Iterator[np.ndarray]:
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
    classes = {label for sample in training_pool(index) for label in sample.labels}
    if not training_pool(index):
        raise InputError(f"{index.root} has no training images, only validation or test images. Add a train split.")
    if strangers := [name for name in index.classes if name not in classes]:
        splits = sorted({str(sample.split) for sample in index.samples if not classes.issuperset(sample.labels)})
        raise InputError(
            f"Found in {' and '.join(splits)} but not in train: the class {some_of(strangers)}. "
            "Add training images for it, correct its name or remove it."
        )
    if len(classes) == 1 and index.task != "detect":
        kind = "classifier" if index.task == "classify" else "segmenter"
        raise InputError(f"{index.root} has only one class, {index.classes[0]}. A {kind} needs at least two.")
    return index.classes


def prepare(
    index: Index,
    preprocess: Preprocess,
    zoom: float,
    val_fraction: float | None,
    deadline: Deadline | None = None,
    is_known: Callable[[bytes], bool] = lambda _: False,
) -> Dataset:
    """Decode everything. With `val_fraction`, validation images are held out of the training images.

    `is_known` tells from a digest whether the run's starting weights or its teacher were trained on a picture.
    """
    classes = training_classes(index)
    pool, preprocess = _read_on_one_scale(training_pool(index), preprocess, zoom, deadline)
    val, test = (
        read_split(
            [sample for sample in index.samples if sample.split == name],
            preprocess,
            None,
            f"Caching {name} images",
            deadline,
        )
        for name in ("val", "test")
    )
    unreadable = [message for split in (pool, val, test) for message in split.store.unreadable.values()]
    report_unreadable(unreadable)

    scored = {*val.digests, *test.digests}
    is_leak = np.array([digest in scored for digest in pool.digests], dtype=bool)
    leaked = [sample.path for sample in pool.where(is_leak).samples]
    if leaked:
        note(f"Left out {len(leaked):,} of the training images, as also in val or test: {some_of(leaked, 3)}")
    train = pool.where(~is_leak)
    if lost := sorted({*classes} - {label for sample in train.samples for label in sample.labels}):
        raise InputError(
            f"No training image is left for the class {some_of(lost)}: "
            "each is unreadable or also in val or test. Add images of its own."
        )

    if val_fraction:
        held = _held_out(train, val_fraction, is_known)
        val = read_split(train.where(held).samples, preprocess, None, "Caching val images", deadline)
        train = train.where(~held)
    if not len(val):
        raise InputError(
            "No image is left to validate on. Give a class at least two different images, "
            "from two groups if there are groups, or a val split with readable images."
        )
    return Dataset(classes, preprocess, train, val, test, unreadable, leaked)


def _read_on_one_scale(
    samples: list[Sample], preprocess: Preprocess, zoom: float, deadline: Deadline | None
) -> tuple[Split, Preprocess]:
    """All deep images share one range of levels, so that a dark one stays darker than a bright one."""
    pool = read_split(samples, preprocess, zoom, "Caching training images", deadline)
    if not pool.store.levels:
        return pool, preprocess
    used = [preprocess.levels] if preprocess.levels else pool.store.levels
    lows, highs = zip(*used, *pool.store.levels, strict=True)
    preprocess = replace(preprocess, levels=(min(lows), max(highs)))
    if used != [preprocess.levels]:
        del pool  # Its entry may now make room for the next.
        pool = read_split(samples, preprocess, zoom, "Caching images again, on one brightness scale", deadline)
    return pool, preprocess


def _held_out(pool: Split, fraction: float, is_known: Callable[[bytes], bool]) -> np.ndarray:
    groups, digests = [sample.group for sample in pool.samples], pool.digests
    labels = [sample.label for sample in pool.samples]
    held = np.array(hold_out(labels, digests, groups, fraction))
    # Added files move the split's edge a little, onto pictures that an earlier run has learnt. Those go back to
    # training, unless they are most of a class's share: a score on the few others would say nothing.
    # A group is held out whole, so only the held pictures matter.
    held_groups = list(compress(groups, held))
    known = [is_known(digest) for digest in digests[held]]
    known_groups = set(filter(None, compress(held_groups, known)))
    unseen = held.copy()
    unseen[held] = [not (seen or group in known_groups) for group, seen in zip(held_groups, known, strict=True)]
    planned, left = Counter(compress(labels, held)), Counter(compress(labels, unseen))
    if planned == left or any(left[label] < count / 2 for label, count in planned.items()):
        return held
    note(f"Holding out {planned.total() - left.total():,} fewer images, which the start or the teacher has learnt.")
    return unseen


def report_unreadable(messages: Sequence[str]) -> None:
    if messages:
        note(f"Left out {len(messages):,} unreadable file{'s' * (len(messages) > 1)}:")
        for message in messages[:_NAMED_AT_MOST]:
            note(f"  {message}")
        if len(messages) > _NAMED_AT_MOST:
            note(f"  and {len(messages) - _NAMED_AT_MOST:,} more")


def read_split(
    samples: list[Sample],
    preprocess: Preprocess,
    zoom: float | None,
    title: str,
    deadline: Deadline | None = None,
) -> Split:
    store = cached([sample.path for sample in samples], preprocess, zoom, title, deadline)
    return Split(samples, store, np.arange(len(samples))).where(store.shapes[:, 0] > 0)
