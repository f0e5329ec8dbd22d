"""The audit's findings as one document."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.dataset import training_classes
from ..data.index import Index, Sample
from ..errors import InputError, some_of
from .groups import equal_groups, near_leaders
from .thumbnails import Thumbnails, read_thumbnails

_SPLITS = ("train", "val", "test")
_BLANK_RANGE = 4  # grey levels
_COMMON_SIZES = 5


def check_index(index: Index) -> dict[str, Any]:
    """Read every image, and say what is wrong with the data. docs/check.md lists the keys."""
    started = time.monotonic()
    thumbnails = read_thumbnails([sample.path for sample in index.samples])
    samples = [index.samples[place] for place in thumbnails.places]
    is_blank = np.ptp(thumbnails.greys, axis=(1, 2)) <= _BLANK_RANGE
    is_blank &= np.ptp(thumbnails.tints, axis=(1, 2)).max(1) <= _BLANK_RANGE
    return {
        "data": str(index.root),
        "images": len(samples),
        "refusals": _refusals(index, samples, thumbnails.digests),
        "unreadable": list(thumbnails.unreadable),
        "unreadable_reasons": thumbnails.unreadable,
        **_copies(samples, thumbnails, is_blank),
        "blank": [samples[row].path for row in np.flatnonzero(is_blank)],
        **_counts(index, samples),
        "sizes": _sizes(thumbnails.sizes),
        "ignored": index.ignored,
        "seconds": round(time.monotonic() - started, 2),
    }


def _split(sample: Sample) -> str:
    """Data without splits is all training data until a run holds some out."""
    return sample.split or "train"


def _refusals(index: Index, samples: list[Sample], digests: Sequence[bytes]) -> list[str]:
    try:
        classes = training_classes(index)
    except InputError as error:
        return [str(error)]
    scored = {digest for sample, digest in zip(samples, digests, strict=True) if _split(sample) != "train"}
    kept = (sample for sample, digest in zip(samples, digests, strict=True) if digest not in scored)
    usable = {label for sample in kept for label in sample.labels}
    if lost := [name for name in classes if name not in usable]:
        return [f"Each training image of the class {some_of(lost)} is unreadable or also in val or test. Add others."]
    return []


def _copies(samples: list[Sample], thumbnails: Thumbnails, is_blank: np.ndarray) -> dict[str, Any]:
    digests = thumbnails.digests
    exact = equal_groups(digests)
    originals = np.arange(len(samples))
    for rows in exact:
        originals[rows] = rows[0]
    # One of each set of identical images stands for all, however many they are.
    compared = np.flatnonzero((originals == np.arange(len(samples))) & ~is_blank)
    groups = equal_groups(near_leaders(thumbnails.greys, thumbnails.tints, compared)[originals].tolist())

    def paths(chosen: list[list[int]]) -> list[list[str]]:
        return [[samples[row].path for row in rows] for rows in chosen]

    leaks = [rows for rows in groups if len({_split(samples[row]) for row in rows}) > 1]
    return {
        "duplicates": paths(groups),
        "exact_duplicates": paths(exact),
        "near_duplicates": paths([rows for rows in groups if len({digests[row] for row in rows}) > 1]),
        "leaks": paths(leaks),
        "leaked_images": _leaked_images(leaks, samples, digests),
        "conflicts": paths([rows for rows in groups if len({frozenset(samples[row].labels) for row in rows}) > 1]),
    }


def _leaked_images(leaks: list[list[int]], samples: list[Sample], digests: Sequence[bytes]) -> dict[str, int]:
    """Validation and test images with a copy that training would learn; it leaves out the identical ones."""
    counts: Counter[str] = Counter()
    for rows in leaks:
        scored = [row for row in rows if _split(samples[row]) != "train"]
        if {digests[row] for row in rows} - {digests[row] for row in scored}:
            counts.update(_split(samples[row]) for row in scored)
    return {split: counts[split] for split in _SPLITS if counts[split]}


def _counts(index: Index, samples: list[Sample]) -> dict[str, Any]:
    present = {_split(sample) for sample in index.samples}
    splits = [split for split in _SPLITS if split in present]
    counts = Counter((label, _split(sample)) for sample in samples for label in sample.labels)
    sizes = Counter(map(_split, samples))
    return {
        "splits": {split: sizes[split] for split in splits},
        "classes": {name: {split: counts[name, split] for split in splits} for name in index.classes},
    }


def _sizes(sizes: np.ndarray) -> dict[str, Any] | None:
    if not len(sizes):
        return None
    by_area = sizes[np.argsort(sizes.prod(1), kind="stable")]
    kinds, counts = np.unique(sizes, axis=0, return_counts=True)

    def named(size: np.ndarray) -> dict[str, int]:
        return {"width": int(size[1]), "height": int(size[0])}

    return {
        "smallest": named(by_area[0]),
        "median": named(by_area[len(by_area) // 2]),
        "largest": named(by_area[-1]),
        "common": [
            named(kinds[kind]) | {"images": int(counts[kind])}
            for kind in np.argsort(-counts, kind="stable")[:_COMMON_SIZES]
        ],
    }
