"""Reads labelled images from a CSV of paths and labels."""

import re
from array import array
from collections import Counter
from contextlib import suppress
from itertools import repeat
from operator import attrgetter
from pathlib import Path

from ..console import note
from ..errors import InputError, some_of
from .finder import FileFinder
from .index import Sample, SplitName, nfc, split_named
from .limits import check_class_count
from .scan import IMAGE_EXTENSIONS, stem_of
from .sheet import Sheet, read_sheet

TABLE_EXTENSIONS = (".csv", ".tsv")

# Header names without case, spaces or punctuation. An earlier name wins over a later one.
_PATH_NAMES = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagefile", "imagefilename"),
    *("fname", "image", "img", "imagename", "imgname", "photo", "picture", "imageid", "id", "name"),
)
_LABEL_NAMES = ("labelname", "classname", "categoryname", "label", "class", "category", "target")
_FALLBACK_LABEL_NAMES = ("species", "breed", "tag", "labelid", "classid", "categoryid")
_SPLIT_NAMES = ("split",)
_FALLBACK_SPLIT_NAMES = ("set", "subset", "dataset", "partition")  # only where they hold split names
_GROUP_NAMES = ("group", "groupid", "patientid", "patient", "subjectid", "videoid")

_ONE_LABEL = "Multi-label data is not supported"


class NoHeader(InputError):
    """The file has no row that names a path column and a label column."""


def read_table(path: Path, folder_split: SplitName | None = None) -> list[Sample]:
    """The samples that the file lists. `folder_split` is the split of the folder that it lies in."""
    sheet = read_sheet(path, _is_header)
    if sheet is None:
        raise NoHeader(
            f"{path} has no header that names a path column and a label column. Start it with the line "
            '"path,label" (split and group are optional), using commas, semicolons or tabs.'
        )
    path_at, label_at = _only_column(sheet, _PATH_NAMES), _label_column(sheet)
    assert path_at is not None  # or this would not be the header
    split_at = _split_column(sheet, label_at)
    group_at = _only_column(sheet, _GROUP_NAMES)
    _report_unused(sheet, {path_at, label_at, split_at, group_at})
    labels = {cell: nfc(cell) for cell in set(sheet.columns[label_at])}
    check_class_count(len({*labels.values()} - {""}), path)
    _refuse_odd_labels(sheet, label_at)

    files = FileFinder(path.parent)
    first_seen: dict[str, Sample] = {}
    in_a_second_split: set[Sample] = set()
    first_lines = array("q")  # In the order of `first_seen`.
    splits: dict[str | None, SplitName | None] = {None: folder_split}
    unlabelled_tests = 0
    chosen = (repeat(None) if at is None else sheet.columns[at] for at in (split_at, group_at))
    rows = zip(sheet.lines, sheet.columns[path_at], map(labels.get, sheet.columns[label_at]), *chosen, strict=False)
    for line, listed, label, split_name, group in rows:
        if split_name not in splits:
            splits[split_name] = _split_of(sheet, line, split_name, folder_split)
        split = splits[split_name]
        if not label and split == "test":
            unlabelled_tests += 1
            continue
        if not listed or not label:
            missing = "label" if listed else "path"
            raise sheet.error(line, f"the {missing} is empty. Fill it in, or delete the row.")
        file = files.find(listed)
        if file is None:
            raise sheet.error(
                line,
                f"there is no file {listed!r}. Paths are relative to {path.parent}; "
                "correct the path, or delete the row.",
            )
        sample = Sample(file, label, split, nfc(group) if group else None)
        if (first := first_seen.setdefault(file, sample)) is sample:
            first_lines.append(line)
        elif (sample.label, sample.group) != (first.label, first.group):
            raise _contradiction(sheet, line, sample, first_lines[list(first_seen).index(file)], first)
        elif sample != first:
            in_a_second_split.add(sample)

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
            stems = list(map(stem_of, sheet.columns[_columns(header, _PATH_NAMES)[0]]))
            counts, labels = Counter(stems), sheet.columns[_label_columns(header)[0]]
            return {stem: label for stem, label in zip(stems, labels, strict=True) if label and counts[stem] == 1}
    return {}


def _columns(header: list[str], names: tuple[str, ...]) -> list[int]:
    """The columns that have one of `names`, maybe in the plural or numbered, best name first."""
    plain = [re.sub(r"[\W_]", "", cell.casefold()) for cell in header]
    patterns = [rf"{name.removesuffix('y')}(y|ies)" if name.endswith("y") else f"{name}(e?s)?" for name in names]
    return [at for pattern in patterns for at, cell in enumerate(plain) if re.fullmatch(rf"{pattern}\d*", cell)]


def _only_column(sheet: Sheet, names: tuple[str, ...]) -> int | None:
    """The column with the best of `names`, if any."""
    line, header = sheet.header
    best = next(iter(_columns(header, names)), None)
    if best is not None and header.count(header[best]) > 1:
        raise sheet.error(line, f"the column {header[best]!r} occurs twice. Remove or rename one.")
    return best


def _label_columns(header: list[str]) -> list[int]:
    return _columns(header, _LABEL_NAMES) or _columns(header, _FALLBACK_LABEL_NAMES)[:1]


def _is_header(cells: list[str]) -> bool:
    return bool(_columns(cells, _PATH_NAMES) and _label_columns(cells))


def _label_column(sheet: Sheet) -> int:
    """Several label columns are accepted only if they say the same, as a class's name and number do."""
    chosen, *others = _label_columns(sheet.header.cells)
    for other in others:
        forward: dict[str, str] = {}
        backward: dict[str, str] = {}
        for line, cells in sheet.rows:
            ours, theirs = cells[chosen], cells[other]
            if theirs and (forward.setdefault(ours, theirs), backward.setdefault(theirs, ours)) != (
                theirs,
                ours,
            ):
                raise _several_label_columns(sheet, line, chosen, other)
        # "label2", or a second "label", is a further label even where it happens to follow the first.
        stems = {re.sub(r"[\W\d_]", "", sheet.header.cells[at].casefold()) for at in (chosen, other)}
        if len(stems) == 1:
            for line, cells in sheet.rows:
                if cells[other] not in ("", cells[chosen]):
                    raise _several_label_columns(sheet, line, chosen, other)
    return chosen


def _several_label_columns(sheet: Sheet, line: int, first: int, second: int) -> InputError:
    header = sheet.header.cells
    return sheet.error(
        line,
        f"the columns {header[first]!r} and {header[second]!r} give different labels. "
        f"{_ONE_LABEL}: remove or rename the column that is not the class.",
    )


def _split_column(sheet: Sheet, label_at: int) -> int | None:
    at = _only_column(sheet, _SPLIT_NAMES)
    if at is not None and any(sheet.columns[at]):
        return at
    for at in _columns(sheet.header.cells, _FALLBACK_SPLIT_NAMES):
        if any(map(split_named, set(sheet.columns[at]))):
            return at
    for at, column in enumerate(sheet.columns):  # Whatever its name: "phase", "Usage".
        if at != label_at and all(map(split_named, column)) and len(set(map(split_named, set(column)))) > 1:
            return at
    return None


def _split_of(sheet: Sheet, line: int, value: str, folder_split: SplitName | None) -> SplitName:
    split = split_named(value)
    if split is None:
        raise sheet.error(line, f"the split is {repr(value) if value else 'empty'}. Use train, val or test.")
    if folder_split not in (None, split):
        raise sheet.error(
            line, f"the split is {value!r}, but the file is in the {folder_split} folder. Remove the column."
        )
    return split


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
            raise sheet.error(
                line,
                f"the label {label!r} is a file, not a class. For boxes or masks, give the folder with them and "
                "the images.",
            )
        # Commas and spaces occur in ordinary names ("tench, Tinca tinca"), so they need more evidence.
        by_comma, by_space = re.split(r"\s*,\s*", label), re.split(r"[\s/+&]+", label)
        if (
            re.search(r"[;|\n]|^[\[({].*,.*[\])}]$|^\[.*\s.*\]$", label)
            or (len(by_comma) > 1 and any(part and part in first_lines for part in by_comma))
            or (len(by_space) > 1 and all(part and part in first_lines for part in by_space))
        ):
            raise sheet.error(
                line,
                f"{label!r} looks like several labels. {_ONE_LABEL}: keep one label, "
                "or join the words with _ if they name one class.",
            )


def _contradiction(sheet: Sheet, line: int, sample: Sample, first_line: int, first: Sample) -> InputError:
    if sample.label != first.label:
        return sheet.error(
            line,
            f"{sample.path} has the label {sample.label!r}, but {first.label!r} on line {first_line}. "
            f"{_ONE_LABEL}: keep one of the rows.",
        )
    return sheet.error(line, f"{sample.path} is in another group on line {first_line}. Keep one of the rows.")
