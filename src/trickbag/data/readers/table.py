"""Reads labelled images from a CSV of paths and labels."""

import re
from array import array
from collections import Counter
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from ...console import note
from ...errors import InputError, some_of
from ..index import DataOptions, Index, Sample, SplitName, check_class_count, nfc
from ..scan import IMAGE_EXTENSIONS, stem_of
from ..tables.columns import (
    FALLBACK_LABEL_NAMES,
    LABEL_NAMES,
    PATH_NAMES,
    columns_named,
    geometry_columns,
    is_error_value,
    only_column,
)
from ..tables.finder import FileFinder
from ..tables.groups import group_columns
from ..tables.sheet import Sheet, read_sheet
from ..tables.splits import read_splits
from .base import DataPath, labelled_index

TABLE_EXTENSIONS = (".csv", ".tsv")

_NUMBER = re.compile(r"[-+\N{MINUS SIGN}$€£]*(?P<digits>[\d.,]*\d)(e(?P<power>[-+]?\d+))?( ?([%€°]|°c|[kcmµ]?[mgls]))?")
_DECIMALS = re.compile(r"[.,]0*[1-9]\d*$")
_ONE_LABEL = "Multi-label data is not supported"


class CsvFile:
    layout, task = "a CSV file", "classify"

    def matches(self, data: DataPath) -> bool:
        return data.path.is_file() and data.path.suffix.lower() in (*TABLE_EXTENSIONS, ".txt")

    def read(self, data: DataPath) -> Index:
        return labelled_index(data, read_table(data.path, data.options))


class NoHeader(InputError):
    """The file has no row that names a path column and a label column."""


def read_table(path: Path, options: DataOptions, folder_split: SplitName | None = None) -> list[Sample]:
    """The samples that the file lists. `folder_split` is the split of the folder that it lies in."""
    sheet = read_sheet(path, _is_header)
    if not options.task or sheet is None:
        refuse_geometry(path, sheet)
    if sheet is None:
        raise NoHeader(
            f"{path} has no header that names a path column and a label column. Start it with the line "
            '"path,label" (split and group are optional), using commas, semicolons or tabs.'
        )
    path_at, label_at = only_column(sheet, PATH_NAMES), _label_column(sheet)
    assert path_at is not None  # or this would not be the header
    split_at, splits = read_splits(sheet, label_at, folder_split)
    _report_unused(sheet, {path_at, label_at, split_at, *group_columns(sheet.header.cells, options.group_column)})
    labels = {cell: "" if is_error_value(cell) else nfc(cell) for cell in set(sheet.columns[label_at])}
    if not options.task:
        _refuse_measurements(sheet, label_at, {*labels.values()} - {""})
    check_class_count(len({*labels.values()} - {""}), path)
    _refuse_odd_labels(sheet, label_at)

    files = FileFinder(path.parent)
    first_seen: dict[str, Sample] = {}
    in_a_second_split: set[Sample] = set()
    first_lines = array("q")  # In the order of `first_seen`.
    unlabelled_tests = 0
    unlabelled: dict[int, str] = {}
    for line, listed, cell, split in zip(
        sheet.lines, sheet.columns[path_at], sheet.columns[label_at], splits, strict=True
    ):
        label = labels[cell]
        if not label and split == "test":
            unlabelled_tests += 1
            continue
        if not listed:
            raise sheet.error(line, "the path is empty. Fill it in, or delete the row.")
        if not label:
            unlabelled[line] = cell
            continue
        file = files.find(listed)
        if file is None:
            fix = f"Paths are relative to {path.parent}; correct the path, or delete the row."
            raise sheet.error(line, f"there is no file {listed!r}. {fix}")
        sample = Sample(file, label, split)
        if (first := first_seen.setdefault(file, sample)) is sample:
            first_lines.append(line)
        elif sample.label != first.label:
            both = f"the label {label!r}, but {first.label!r} on line {first_lines[list(first_seen).index(file)]}"
            raise sheet.error(line, f"{file} has {both}. {_ONE_LABEL}: keep one of the rows.")
        elif sample != first:
            in_a_second_split.add(sample)

    if unlabelled:
        (line, cell), *others = unlabelled.items()
        found = f"{cell}, a spreadsheet's error value" if cell else "empty"
        more = f" The same goes for line {some_of([other for other, _ in others], 20)}." if others else ""
        raise sheet.error(line, f"the label is {found}. Fill it in, or delete the row.{more}")
    samples = [*first_seen.values(), *in_a_second_split]
    if unlabelled_tests:
        note(f"Left out the test rows of {path} that have no label: {unlabelled_tests:,}.")
    elif not samples:
        raise InputError(f"{path} lists no images. Add one row per image under the header.")
    if in_a_second_split:
        samples.sort(key=lambda sample: sample.split or "")
    return sorted(samples, key=attrgetter("path"))


def listed_labels(path: Path) -> dict[str, str]:
    """By the stems of the files that it lists once; empty if it is no table of labels."""
    with suppress(InputError):
        if sheet := read_sheet(path, _is_header):
            header = sheet.header.cells
            stems = list(map(stem_of, sheet.columns[columns_named(header, PATH_NAMES)[0]]))
            counts, labels = Counter(stems), sheet.columns[_label_columns(header)[0]]
            return {stem: label for stem, label in zip(stems, labels, strict=True) if label and counts[stem] == 1}
    return {}


def _label_columns(header: list[str]) -> list[int]:
    return columns_named(header, LABEL_NAMES) or columns_named(header, FALLBACK_LABEL_NAMES)[:1]


def _is_header(cells: list[str]) -> bool:
    return bool(columns_named(cells, PATH_NAMES) and _label_columns(cells))


def _label_column(sheet: Sheet) -> int:
    """Several label columns are accepted only if they say the same, as a class's name and number do."""
    chosen, *others = _label_columns(header := sheet.header.cells)
    for other in others:
        forward, backward = dict[str, str](), dict[str, str]()
        # "label2", or a second "label", is a further label even where it happens to follow the first.
        is_a_second = len({re.sub(r"[\W\d_]", "", header[at].casefold()) for at in (chosen, other)}) == 1
        for line, ours, theirs in zip(sheet.lines, sheet.columns[chosen], sheet.columns[other], strict=True):
            expected = ours if is_a_second else forward.get(ours, theirs)
            if theirs and (forward.setdefault(ours, expected) != theirs or backward.setdefault(theirs, ours) != ours):
                names = f"the columns {header[chosen]!r} and {header[other]!r}"
                fix = "remove or rename the column that is not the class."
                raise sheet.error(line, f"{names} give different labels. {_ONE_LABEL}: {fix}")
    return chosen


def refuse_geometry(path: Path, sheet: Sheet | None = None) -> None:
    other_way = " To classify whole images by its labels, add --task classify." if sheet else ""
    with suppress(InputError):
        sheet = sheet or read_sheet(
            path, lambda cells: bool(columns_named(cells, PATH_NAMES) and geometry_columns(cells))
        )
    if sheet and (found := geometry_columns(sheet.header.cells)):
        raise InputError(
            f"{path} is a table of boxes or outlines ({some_of(found)}), and detection and segmentation do not read "
            f"tables yet. Export boxes as COCO or Pascal VOC, and outlines as PNG masks.{other_way}"
        )


def _refuse_measurements(sheet: Sheet, label_at: int, labels: set[str]) -> None:
    """Whole numbers are classes. A few words among measurements, such as NA, change nothing."""
    numbers = [match for label in sorted(labels) if (match := _NUMBER.fullmatch(label.lower()))]
    fractions = [each.string for each in numbers if _DECIMALS.search(each["digits"]) or "-" in (each["power"] or "")]
    if fractions and len(numbers) > len(labels) / 2:
        raise InputError(
            f"The column {sheet.header.cells[label_at]!r} of {sheet.path} holds numbers such as "
            f"{some_of(fractions[:3])}. That is regression, which is not supported yet. "
            "If they are names of classes, add --task classify."
        )


def _report_unused(sheet: Sheet, used: set[int | None]) -> None:
    """A misspelt split or group column must not go unnoticed."""
    header = sheet.header.cells
    if unused := [name for at, name in enumerate(header) if name and at not in used]:
        read = [name for at, name in enumerate(header) if at in used]
        note(f"{sheet.path}: reading the columns {some_of(read)}; not using {some_of(unused)}.")


def _refuse_odd_labels(sheet: Sheet, label_at: int) -> None:
    first_lines = dict(zip(reversed(sheet.columns[label_at]), reversed(sheet.lines), strict=True))
    for label, line in sorted(first_lines.items(), key=lambda item: item[1]):
        if label.lower().endswith((*IMAGE_EXTENSIONS, ".txt", ".xml", ".json")) and re.search(r"[/\\\d]", label):
            fix = "For boxes or masks, give the folder with them and the images."
            raise sheet.error(line, f"the label {label!r} is a file, not a class. {fix}")
        # Commas and spaces occur in ordinary names ("tench, Tinca tinca"), so they need more evidence.
        by_comma, by_space = re.split(r"\s*,\s*", label), re.split(r"[\s/+&]+", label)
        if (
            re.search(r"[;|\n]|^[\[({].*,.*[\])}]$|^\[.*\s.*\]$", label)
            or (len(by_comma) > 1 and any(part and part in first_lines for part in by_comma))
            or (len(by_space) > 1 and all(part and part in first_lines for part in by_space))
        ):
            fix = "keep one label, or join the words with _ if they name one class."
            raise sheet.error(line, f"{label!r} looks like several labels. {_ONE_LABEL}: {fix}")
