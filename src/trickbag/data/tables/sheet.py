"""Turns a CSV file, as people and spreadsheets save it, into a header and numbered rows of text."""

import csv
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ..index import check_label_file

_DELIMITERS = ",;\t"
_MAX_ROWS_ABOVE_HEADER = 50
_ROWS_AT_A_TIME = 200
_MAX_SHARED_CELLS = 50_000
_INVISIBLE = "\ufeff\u200b"  # left by joined files and by pasting; `str.strip` keeps them


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: Row
    lines: Sequence[int]  # where each row starts
    columns: list[list[str]]  # one for each cell of the header; they take a fraction of the memory of rows

    @property
    def rows(self) -> Iterator[Row]:
        return (Row(line, cells) for line, *cells in zip(self.lines, *self.columns, strict=True))

    def error(self, line: int, problem: str) -> InputError:
        return _error(self.path, line, problem)


def read_sheet(path: Path, is_header: Callable[[list[str]], bool]) -> Sheet | None:
    """The rows under the first header found with any delimiter; None if there is no header."""
    text = _read_text(path)
    for delimiter in _DELIMITERS:
        top = islice(_parse(path, text, delimiter, strict=False), _MAX_ROWS_ABOVE_HEADER)
        if header := next((row for row in top if is_header(row.cells)), None):
            below = (row for row in _parse(path, text, delimiter, strict=True) if row.line > header.line)
            rows = (row for row in below if row.cells != header.cells and not _is_comment(row))
            return _by_columns(path, header, rows)
    return None


def _by_columns(path: Path, header: Row, rows: Iterator[Row]) -> Sheet:
    lines = array("q")
    columns: list[list[str]] = [[] for _ in header.cells]
    shared: dict[str, str] = {}  # Labels and splits repeat.
    while some := list(islice(rows, _ROWS_AT_A_TIME)):
        if long := next((row for row in some if len(row.cells) > len(columns)), None):
            fault = f"{len(long.cells)} fields under a header of {len(columns)}"
            fix = "Put quotes around a field that holds the delimiter, and give each image one label"
            raise _error(path, long.line, f"{fault}. {fix}: multi-label data is not supported.")
        starts, records = zip(*some, strict=True)
        lines.extend(starts)
        if len(shared) > _MAX_SHARED_CELLS:
            shared.clear()
        # The header gives short rows their full width.
        for column, (_, *cells) in zip(columns, zip_longest(header.cells, *records, fillvalue=""), strict=True):
            column.extend(map(shared.setdefault, cells, cells))
    return Sheet(path, header, lines, columns)


def _error(path: Path, line: int, problem: str) -> InputError:
    return InputError(f"{path}, line {line}: {problem}")


def _read_text(path: Path) -> str:
    try:
        check_label_file(path)
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _error(path, line, 'the text is not UTF-8. Save the file as "CSV UTF-8".') from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None


def _parse(path: Path, text: str, delimiter: str, strict: bool) -> Iterator[Row]:
    """Rows that are not blank, without padding or trailing empty cells."""
    # The csv module skips spaces before an opening quote, but not after a closing one.
    text = re.sub(f'" +(?={delimiter}|$)', '"', text, flags=re.MULTILINE)
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))  # StringIO would copy it at four times the size.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for record in reader:
            cells = [cell.strip(_INVISIBLE).strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            problem = f'a quoted field is malformed ({error}). Close its quotes, and write " inside it as "".'
            raise _error(path, line, problem) from None


def _is_comment(row: Row) -> bool:
    return len(row.cells) == 1 and row.cells[0].startswith(("# ", "```"))
