"""The audit for people: in full for `trickbag check`, and in short for training."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ..console import counted, duration
from ..data.copies import equal_groups
from ..data.dataset import Dataset
from ..errors import some_of

_LISTED = 5
_CLASSES_LISTED = 12
_STRONG_IMBALANCE = 10
_FEW_IMAGES = 10
_ODD_SIZE = 4  # times shorter than the median image


def describe(result: dict[str, Any]) -> list[str]:
    """The lines for `check_index`'s result. Names come as they are: the caller makes them printable."""
    findings = [*_findings(result)]
    return [
        f"Checked {counted(result['images'], 'image')} in {result['data']} ({duration(result['seconds'])}).",
        *_sizes(result["sizes"]),
        *_ignored(result["ignored"]),
        "",
        *_table(result["classes"], result["splits"]),
        *(line for finding in findings for line in ("", *finding)),
        *([] if findings else ["", "Found no unreadable files, duplicates, leaks or conflicting labels."]),
    ]


def brief(data: Dataset) -> list[str]:
    """What shows without a look at the pixels, in at most two lines."""
    splits = data.train, data.val, data.test
    labels = [sample.label for split in splits for sample in split.samples]
    groups = equal_groups(digest for split in splits for digest in split.digests)
    found = []
    if copies := sum(len(group) - 1 for group in groups):
        found.append(counted(copies, "exact duplicate"))
    if conflicts := sum(len({labels[place] for place in group}) > 1 for group in groups):
        found.append(f"{counted(conflicts, 'picture')} under two labels")
    if imbalance := _imbalance(Counter(labels[: len(data.train)])):
        found.append(f"uneven classes ({imbalance})")
    if not found:
        return []
    return [f"The data has {', '.join(found)}. `trickbag check` gives the details."]


def _findings(result: dict[str, Any]) -> Iterator[list[str]]:
    """Each finding's lines, the gravest first."""

    def files(paths: list[str]) -> list[str]:
        return [path.removeprefix(result["data"].rstrip(os.sep) + os.sep) for path in paths]

    def groups(key: str) -> list[str]:
        near = {group[0] for group in result["near_duplicates"]}
        return _listing(
            [
                f"{'near ' if group[0] in near else 'exact'}  {_ends(files(group))}"
                for group in sorted(result[key], key=len, reverse=True)
            ]
        )

    for refusal in result["refusals"]:
        yield [f"Training would refuse this data. {refusal}"]
    if reasons := list(result["unreadable_reasons"].values()):
        yield [f"Unreadable: {counted(len(reasons), 'file')}, which training leaves out.", *_listing(reasons)]
    if conflicts := result["conflicts"]:
        title = f"Conflicts: {counted(len(conflicts), 'picture')} under more than one label."
        yield [f"{title} Keep the copy whose label is right.", *groups("conflicts")]
    if leaks := result["leaks"]:
        yield [f"Leaks: {counted(len(leaks), 'picture')} in more than one split. {_on_leaks(result)}", *groups("leaks")]
    if duplicates := result["duplicates"]:
        spare = counted(sum(len(group) - 1 for group in duplicates), "spare file")
        title = f"Duplicates: {counted(len(duplicates), 'picture')} with {spare}. Training keeps each in one split."
        yield [title, *groups("duplicates")]
    if blank := result["blank"]:
        yield [
            f"Blank: {counted(len(blank), 'image')} of one flat colour. Remove any not meant.",
            *_listing(files(blank)),
        ]
    if advice := [*_on_classes(result["classes"])]:
        yield advice


def _on_leaks(result: dict[str, Any]) -> str:
    shares = [f"{count:,} of {result['splits'][split]:,} {split}" for split, count in result["leaked_images"].items()]
    if not shares:
        return "Training learns none of them."
    return f"Training leaves out its copies of {' and '.join(shares)} images."


def _on_classes(classes: dict[str, dict[str, int]]) -> Iterator[str]:
    trained = {name: counts["train"] for name, counts in classes.items() if counts.get("train")}
    if imbalance := _imbalance(trained):
        yield f"Uneven classes: {imbalance}. Judge by balanced accuracy; --balance draws rare classes more often."
    if few := [name for name, count in trained.items() if count < _FEW_IMAGES]:
        yield f"Under {_FEW_IMAGES} training images: {some_of(few)}. Add more if you can."
    for split in ("val", "test"):
        if absent := [name for name in trained if classes[name].get(split) == 0]:
            yield f"No {split} images: {some_of(absent)}. Add some, or the score leaves these classes out."


def _imbalance(counts: Mapping[str, int]) -> str | None:
    ranked = Counter(counts).most_common()
    if not ranked or ranked[0][1] < _STRONG_IMBALANCE * ranked[-1][1]:
        return None
    (largest, most), (smallest, fewest) = ranked[0], ranked[-1]
    return f"{largest} has {most:,} training images and {smallest} {fewest:,}"


def _table(classes: dict[str, dict[str, int]], splits: dict[str, int]) -> list[str]:
    """The largest and the smallest classes. Names come last, where no width or script upsets the columns."""

    def row(counts: dict[str, int], name: str) -> str:
        return "".join(f"{count:>10,}" for count in counts.values()) + f"  {name}"

    rows = [row(classes[name], name) for name in sorted(classes, key=lambda name: -classes[name].get("train", 0))]
    if len(rows) > _CLASSES_LISTED:
        rows[_LISTED:-_LISTED] = [f"  ... {len(rows) - 2 * _LISTED:,} more classes; --json lists all"]
    return ["".join(f"{split:>10}" for split in splits) + "  class", *rows, row(splits, "(all)")]


def _sizes(sizes: dict[str, Any] | None) -> list[str]:
    if not sizes:
        return []
    low, median, high = (f"{sizes[key]['width']}x{sizes[key]['height']}" for key in ("smallest", "median", "largest"))
    if len(sizes["common"]) == 1:
        return [f"Sizes: all {median}."]
    line = f"Sizes by area: from {low} to {high}, median {median}."
    if _ODD_SIZE * min(sizes["smallest"].values()) <= min(sizes["median"].values()):
        line += " The smallest may be previews or icons."
    return [line]


def _ignored(ignored: dict[str, int]) -> list[str]:
    kinds = [f"{count:,} {extension}" for extension, count in Counter(ignored).most_common()]
    return [f"Ignored, as not images: {some_of(kinds)}."] if kinds else []


def _listing(items: list[str]) -> list[str]:
    more = [f"and {len(items) - _LISTED:,} more; --json lists all"] if len(items) > _LISTED else []
    return [f"  {item}" for item in (*items[:_LISTED], *more)]


def _ends(group: list[str]) -> str:
    """Files come folder by folder, so a group's first and last show the splits or classes that it spans."""
    return some_of([group[0], group[-1], *group[1:-1]], 2)
