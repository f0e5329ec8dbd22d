"""The column that says which rows are held out, whatever its name."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path

from ...console import note
from ...errors import InputError
from ..index import Sample, SplitName, split_named
from .columns import LABEL_NAMES, PATH_NAMES, YES_OR_NO, columns_named, only_column, plain
from .finder import files_of_rows
from .sheet import Sheet, read_sheet

_FALLBACK_NAMES = ("set", "subset", "dataset", "partition")  # Only where they hold split names.
_FLAG = re.compile(
    r"(?:is|in|for|use|usefor)?(train|training|val|valid|validation|test|testing|holdout|heldout|eval)"
    r"(?:set|split|image|img|sample|flag|data)?"
)
_AMBIGUOUS_FLAGS = ("test", "valid", "traintest", "trainval", "testtrain")  # A lab test's result, or which is 1?
_MAX_SPELLINGS = 50  # A column with more values is no split.


def read_splits(
    sheet: Sheet, label_at: int | None, folder_split: SplitName | None = None
) -> tuple[int | None, list[SplitName | None]]:
    """The column, if any, and each row's split. `folder_split` is that of the folder which the table lies in."""
    counts = {at: Counter(column) for at, column in enumerate(sheet.columns) if at != label_at}
    few = {at: found for at, found in counts.items() if len(found) <= _MAX_SPELLINGS}
    at = _column_of_names(sheet, few)
    at, cells = (at, sheet.columns[at]) if at is not None else _from_flags(sheet, {} if folder_split else few)
    splits = {cell: _split_in(cell) for cell in set(cells)}
    for line, cell in zip(sheet.lines, cells, strict=False):
        if splits[cell] is None:
            raise sheet.error(line, f"the split is {repr(cell) if cell else 'empty'}. Use train, val or test.")
        if folder_split not in (None, splits[cell]):
            raise sheet.error(
                line, f"the split is {cell!r}, but the file is in the {folder_split} folder. Remove the column."
            )
    return at, [splits[cell] for cell in cells] or [folder_split] * len(sheet.lines)


def _column_of_names(sheet: Sheet, counts: dict[int, Counter[str]]) -> int | None:
    if (at := only_column(sheet, ("split",))) is not None and any(sheet.columns[at]):
        return at
    usual = columns_named(sheet.header.cells, _FALLBACK_NAMES)
    for at in sorted(counts, key=lambda at: at not in usual):
        named = {cell: split for cell in counts[at] if (split := _split_in(cell))}
        is_split = len(set(named.values())) > 1 and ("train" in named.values() or len(named) == len(counts[at]))
        if (named and at in usual) or (is_split and 2 * sum(counts[at][cell] for cell in named) > counts[at].total()):
            return at
    return None


def _from_flags(sheet: Sheet, counts: dict[int, Counter[str]]) -> tuple[int | None, list[str]]:
    """Columns of yes and no, such as fastai's is_valid and CUB's is_training_image."""
    flags = {}
    for at, found in counts.items():
        name = sheet.header.cells[at]
        if not {YES_OR_NO.get(cell.casefold()) for cell in found} >= {True, False}:
            continue
        yes = sum(count for cell, count in found.items() if YES_OR_NO.get(cell.casefold()))
        split = (match := _FLAG.fullmatch(plain(name))) and _split_in(match[1])
        if plain(name) in _AMBIGUOUS_FLAGS or (split == "val" and yes > found.total() / 2):
            raise sheet.error(
                sheet.header.line,
                f"the column {name!r} may or may not say which rows are held out. If it does, write it as a column "
                "named split, with train, val or test; if not, rename it.",
            )
        if split:
            flags[at] = split

    def split_of(cells: tuple[str, ...]) -> str:
        answers = [YES_OR_NO.get(cell.casefold()) for cell in cells]
        if None in answers:
            return cells[answers.index(None)]
        return next(compress(flags.values(), answers), "val" if "train" in flags.values() else "train")

    return next(iter(flags), None), list(map(split_of, zip(*(sheet.columns[at] for at in flags), strict=True)))


def _split_in(cell: str) -> SplitName | None:
    """A table's words for a split are freer than a folder's, which could be a class."""
    word = re.sub(r"^(public|private)|(set|data|split)$", "", plain(cell))
    return "val" if word in ("holdout", "heldout", "eval", "evaluation") else split_named(word)


def with_listed_splits(samples: list[Sample], table: Path) -> list[Sample] | None:
    """The samples with the splits that a table beside their folders gives, if it has any. Others are for training."""
    with suppress(InputError):  # It need not be about these images.
        if sheet := read_sheet(table, lambda cells: len(cells) > 1 and bool(columns_named(cells, PATH_NAMES))):
            at, splits = read_splits(sheet, next(iter(columns_named(sheet.header.cells, LABEL_NAMES)), None))
            files = files_of_rows(sheet, {sample.path for sample in samples}) if at is not None else ()
            listed = dict(zip(files, splits, strict=False))
            if listed.keys() - {None}:
                note(f"Taking the splits from {table}.")
                return [replace(sample, split=listed.get(sample.path, "train")) for sample in samples]
    return None
