"""Which images belong together, as those of one patient or one video do, and must stay on one side of a split."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...console import note
from ...errors import InputError, some_of
from ..index import Index, Sample, nfc
from ..split import DisjointSets
from .columns import FALLBACK_LABEL_NAMES, PATH_NAMES, YES_OR_NO, columns_named, is_error_value, plain
from .finder import files_of_rows
from .sheet import read_sheet

NO_GROUPS = "none"

# These always group images. So do the identifiers of `_OCCASIONS`, but not their numbers, which are per person.
_PEOPLE = "group|patient|pat|pt|subject|subj|person|participant|individual|donor|video"
_OCCASIONS = "case|study|series|exam|visit|scan|clip|sequence|slide|wsi|specimen|lesion|eye|accession"
# These do if the data can be split by them. So does any other column of identifiers.
_SOURCES = (
    "site|hospital|clinic|center|centre|institution|location|camera|scanner|device|scene|session|batch|lot|plate|well"
    "|wafer|animal|user|author|writer|photographer|driver|sample|recording|track|fold|kfold"
)
_ID, _NUMBER = "ids?|uid|uuid|instanceuid|identifier|hash", "no|nr|num|number|name|code|key|idx|index|ref"
_CERTAIN = re.compile(f"(id|anon)?({_PEOPLE})s?({_ID}|{_NUMBER})?(anon)?|({_OCCASIONS})({_ID})|mrn|pid")
_POSSIBLE = re.compile(f"({_OCCASIONS}|{_SOURCES})s?({_ID}|{_NUMBER})?")
_ENDS_IN_ID = re.compile(r"(?i:[\W_]id)$|[a-z]I[Dd]$")
_IN_A_PATH = re.compile(
    r"(?<![a-z])(patient|subject|subj|sub|person|participant|case|study|video|clip|seq|sequence|slide)"
    r"[-_ ]?(?:id)?[-_ ]?(\d+)"
)
_MISSING = frozenset({"", "na", "nan", "null", "none", "unknown", "missing"})
_MIN_GROUPS, _MAX_SHARE = 3, 0.6


class _Column(NamedTuple):
    name: str
    is_certain: bool
    values: dict[str, str]  # By the image's path.


def group_columns(header: list[str], chosen: Sequence[str]) -> dict[int, bool]:
    """The columns that may group images, and whether each surely does. `chosen` names replace the usual ones."""
    names = dict(enumerate(map(plain, header)))
    if chosen:
        return {at: True for at, name in names.items() if name in map(plain, chosen)}
    taken = {*columns_named(header, PATH_NAMES)[:1], *columns_named(header, FALLBACK_LABEL_NAMES)}
    found = {}
    for at, cell in enumerate(header):
        name = plain(re.sub(r"\(.*\)", "", cell))
        if at not in taken and (_CERTAIN.fullmatch(name) or _POSSIBLE.fullmatch(name) or _ENDS_IN_ID.search(cell)):
            found[at] = bool(_CERTAIN.fullmatch(name))
    return found


def with_groups(index: Index, tables: Iterable[Path], chosen: Sequence[str]) -> Index:
    """Groups come from the columns of `tables`, and from names such as patient_07 in the images' paths."""
    if [plain(name) for name in chosen] == [NO_GROUPS]:
        return index
    columns: dict[str, _Column] = {}
    for column in (column for table in tables for column in _read_columns(table, index.samples, chosen)):
        columns.setdefault(plain(column.name), column).values.update(column.values)
    if missing := [name for name in chosen if plain(name) not in columns]:
        raise InputError(f"--group-column {missing[0]} cannot apply: no CSV file of {index.root} has that column.")
    candidates = [*columns.values(), *([] if chosen else _read_paths(index))]
    used: list[_Column] = []
    groups: dict[str, str] = {}
    for column in sorted(candidates, key=lambda each: (not each.is_certain, not re.search(_PEOPLE, plain(each.name)))):
        joined, is_required = _joined([*used, column]), chosen or (column.is_certain and not used)
        if is_required or (_links_more(joined, groups) and _can_be_split(index.samples, joined)):
            used, groups = [*used, column], joined
        elif _links_more(joined, groups):
            note(f"Not grouping the images by {column.name}: the data cannot be split along it.")
    if not groups:
        return index
    names = some_of([column.name for column in used])
    note(f"The images form {len(set(groups.values())):,} groups by {names}. Each is only trained on or only scored.")
    return replace(index, samples=[replace(sample, group=groups.get(sample.path)) for sample in index.samples])


def _read_columns(table: Path, samples: list[Sample], chosen: Sequence[str]) -> Iterator[_Column]:
    sheet = None
    with suppress(InputError):  # The table of labels has been read already, and others need not be readable.
        sheet = read_sheet(table, lambda cells: bool(columns_named(cells, PATH_NAMES) and group_columns(cells, chosen)))
    if sheet is None:
        return
    files = files_of_rows(sheet, {sample.path for sample in samples})
    for at, is_certain in group_columns(sheet.header.cells, chosen).items():
        known = {cell for cell in set(sheet.columns[at]) if plain(cell) not in _MISSING and not is_error_value(cell)}
        is_a_flag = len(known) == 2 and all(cell.casefold() in YES_OR_NO for cell in known)
        rows = zip(files, sheet.columns[at], strict=True)
        values = {file: nfc(cell) for file, cell in rows if file and cell in known}
        yield _Column(sheet.header.cells[at], is_certain and not is_a_flag, values)


def _read_paths(index: Index) -> list[_Column]:
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for sample in index.samples:
        for match in _IN_A_PATH.finditer(index.relative(sample).lower()):
            found[match[1]][sample.path] = match[0]
    return [_Column(f"the {word} number in their paths", False, values) for word, values in found.items()]


def _joined(columns: list[_Column]) -> dict[str, str]:
    """Each image's group, named by its first value. Images that share a value in any column share a group."""
    sets: DisjointSets[tuple[int, str]] = DisjointSets()
    first: dict[str, tuple[int, str]] = {}
    for number, column in enumerate(columns):
        spellings: dict[tuple[str, ...], str] = {}
        for value in set(column.values.values()):
            sets.join((number, value), (number, spellings.setdefault(_gist(value), value)))
        for path, value in column.values.items():
            sets.join((number, value), first.setdefault(path, (number, value)))
    names = {key: sets.root(key) for key in set(first.values())}
    named = {key: f"{columns[number].name} {value}" if number else value for key, (number, value) in names.items()}
    return {path: named[key] for path, key in first.items()}


def _gist(value: str) -> tuple[str, ...]:
    """People type P7, p-07 and "P 7" for one patient, and a spreadsheet turns 007 into 7.0."""
    text = re.sub(r"(?<=\d)[.,]0+$", "", unicodedata.normalize("NFKC", value).casefold())
    return tuple(part.lstrip("0") for part in re.findall(r"\d+|[^\W\d_]+", re.sub(r"(?<=\D)[\W_]+(?=\D)", "", text)))


def _links_more(joined: dict[str, str], before: dict[str, str]) -> bool:
    return len(joined) - len(set(joined.values())) > len(before) - len(set(before.values()))


def _can_be_split(samples: list[Sample], groups: dict[str, str]) -> bool:
    """Whether the groups agree with the data's own splits, and leave room to hold out some of each class."""
    pool = [sample for sample in samples if sample.split in (None, "train")]
    sizes = Counter(groups.get(sample.path, sample.path) for sample in pool)
    if any(groups.get(sample.path) in sizes for sample in samples if sample.split in ("val", "test")):
        return False
    images = Counter(sample.label for sample in pool)
    units = Counter(label for label, _ in {(sample.label, groups.get(sample.path, sample.path)) for sample in pool})
    whole_classes = sum(units[label] == 1 < count for label, count in images.items())
    is_fine_enough = len(sizes) >= _MIN_GROUPS and max(sizes.values()) <= _MAX_SHARE * len(pool)
    return is_fine_enough and whole_classes <= len(images) // 10
