"""The audit's findings as one document."""

import time
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from ..console import progress
from ..data.copies import equal_groups, find_copies
from ..data.dataset import training_classes
from ..data.decode import Unreadable, decode
from ..data.digests import DIGEST, Digests
from ..data.index import Index, Sample
from ..data.preprocess import THUMBNAIL_SIDE, thumbnail
from ..data.threads import map_in_threads
from ..errors import InputError, some_of

_SPLITS = ("train", "val", "test")
_BLANK_RANGE = 4  # grey levels
_COMMON_SIZES = 5
_DECODED_SIDE = 48  # At least: large JPEGs are decoded at a fraction of their size.


class _Seen(NamedTuple):
    """The little that the audit needs of an image."""

    digest: bytes
    shape: tuple[int, int]
    thumbnail: np.ndarray
    is_blank: bool


def check_index(index: Index) -> dict[str, Any]:
    """Read every image, and say what is wrong with the data. docs/check.md lists the keys."""
    started, count = time.monotonic(), len(index.samples)
    samples: list[Sample] = []
    unreadable, blank = {}, []
    digests, sizes = np.zeros(count, DIGEST), np.zeros((count, 2), np.int64)
    thumbnails = np.zeros((count, THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.uint8)
    with progress("Reading images") as update:
        for place, (sample, seen) in enumerate(zip(index.samples, map_in_threads(_read, index.samples), strict=True)):
            if isinstance(seen, str):
                unreadable[sample.path] = seen
            else:
                digests[len(samples)], sizes[len(samples)], thumbnails[len(samples)], is_blank = seen
                samples.append(sample)
                blank += [sample.path] * is_blank
            if place % 16 == 0:
                update(place / count)
    digests, sizes = digests[: len(samples)], sizes[: len(samples)]
    pictures = find_copies(samples, digests, thumbnails).tolist()
    return {
        "data": str(index.root),
        "images": len(samples),
        "refusals": _refusals(index, samples, pictures),
        "unreadable": list(unreadable),
        "unreadable_reasons": unreadable,
        **_copies(samples, Digests(digests), pictures),
        "blank": blank,
        **_counts(index, samples),
        "sizes": _sizes(sizes),
        "ignored": index.ignored,
        "seconds": round(time.monotonic() - started, 2),
    }


def _read(sample: Sample) -> _Seen | str:
    """Or why the file is unreadable."""
    try:
        decoded = decode(sample.image, at_least=_DECODED_SIDE)
    except Unreadable as error:
        return str(error)
    small = thumbnail(decoded.image)
    is_blank = np.ptp(small) <= _BLANK_RANGE  # In grey. Colours, which take longer, are looked at only then.
    is_blank = is_blank and np.ptp(np.asarray(decoded.image.resize((32, 32))), (0, 1)).max() <= _BLANK_RANGE
    return _Seen(decoded.digest, decoded.shape, small, bool(is_blank))


def _split(sample: Sample) -> str:
    """Data without splits is all training data until a run holds some out."""
    return sample.split or "train"


def _refusals(index: Index, samples: list[Sample], pictures: list[int]) -> list[str]:
    try:
        classes = training_classes(index)
    except InputError as error:
        return [str(error)]
    scored = {picture for sample, picture in zip(samples, pictures, strict=True) if _split(sample) != "train"}
    kept = (sample for sample, picture in zip(samples, pictures, strict=True) if picture not in scored)
    usable = {label for sample in kept for label in sample.labels}
    if lost := [name for name in classes if name not in usable]:
        return [f"Each training image of the class {some_of(lost)} is unreadable or also in val or test. Add others."]
    return []


def _copies(samples: list[Sample], digests: Digests, pictures: list[int]) -> dict[str, Any]:
    exact, groups = equal_groups(digests), equal_groups(pictures)

    def paths(chosen: list[list[int]]) -> list[list[str]]:
        return [[samples[row].path for row in rows] for rows in chosen]

    leaks = [rows for rows in groups if len({_split(samples[row]) for row in rows}) > 1]
    return {
        "duplicates": paths(groups),
        "exact_duplicates": paths(exact),
        "near_duplicates": paths([rows for rows in groups if len({digests[row] for row in rows}) > 1]),
        "leaks": paths(leaks),
        "leaked_images": _leaked_images(leaks, samples),
        "conflicts": paths([rows for rows in groups if len({frozenset(samples[row].labels) for row in rows}) > 1]),
    }


def _leaked_images(leaks: list[list[int]], samples: list[Sample]) -> dict[str, int]:
    """How many validation and test images have a copy among the training files."""
    splits = [[_split(samples[row]) for row in rows] for rows in leaks]
    counts = Counter(split for found in splits if "train" in found for split in found if split != "train")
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

    commonest = np.argsort(-counts, kind="stable")[:_COMMON_SIZES]
    ranked = {name: named(by_area[at]) for name, at in (("smallest", 0), ("median", len(sizes) // 2), ("largest", -1))}
    return ranked | {"common": [named(kinds[kind]) | {"images": int(counts[kind])} for kind in commonest]}
