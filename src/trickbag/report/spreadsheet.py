"""CSV files that are safe to open in a spreadsheet."""

import csv
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..runs.folder import replacing

_FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """The first row's keys name the columns. Excel needs the byte-order mark to read the file as UTF-8."""
    with (
        replacing(path) as partial,
        partial.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file,
    ):
        writer, columns = csv.writer(file), None
        for row in rows:
            if columns is None:
                columns = list(row)
                writer.writerow(map(_inert, columns))
            writer.writerow([_inert(row[column]) for column in columns])


def _inert(cell: Any) -> Any:
    """An apostrophe keeps text from being run as a formula. Full-width signs start one too."""
    is_formula = isinstance(cell, str) and unicodedata.normalize("NFKC", cell).lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell
