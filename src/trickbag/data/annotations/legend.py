"""What the numbers or colours in masks stand for."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..folder_names import split_of_folder
from ..index import loosely, nfc
from ..scan import Folder
from ..tables.sheet import read_sheet
from .files import reading

IGNORED = 255  # The class number of pixels that are neither trained on nor scored.
LEGEND = "classes.json"
_LEGENDS = (LEGEND, "labelmap.txt", "_classes.csv")
_IGNORE = "ignore"

Value = int | str  # A pixel's number, or its colour as "#rrggbb".


@dataclass(frozen=True)
class Legend:
    meanings: tuple[tuple[Value, str | None], ...]  # Each value with its class, or None if it is ignored.

    @property
    def is_coloured(self) -> bool:
        return isinstance(self.meanings[0][0], str)

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in self.meanings if name is not None))

    def value_of(self, name: str) -> Value:
        return next(value for value, meaning in self.meanings if meaning == name)


def find_legend(tree: Folder) -> tuple[Path, Legend] | None:
    """The legend in the data; for the folder of one split, also the one beside it."""
    above = [tree.path.parent / name for name in _LEGENDS] if split_of_folder(tree.name) else []
    files = [file for file in tree.all_other_files() if file.name.lower() in _LEGENDS]
    files = files or [file for file in above if file.is_file()]
    meanings: dict[Value, str | None] = {}
    for file in files:  # Roboflow writes one in each split.
        with reading(file, "class list"):
            read = {".json": _from_json, ".txt": _from_labelmap, ".csv": _from_csv}[file.suffix.lower()]
            for value, name in read(file):
                meaning = None if loosely(name) == _IGNORE else nfc(name).strip()
                if meaning == "":
                    raise ValueError(f"{value} has no name")
                if meanings.setdefault(value, meaning) != meaning:
                    raise ValueError(f"{value} stands for both {meanings[value] or _IGNORE} and {name}")
            if len(set(map(type, meanings))) != 1:
                raise ValueError("it must give either a number or a colour for every class")
    return (files[0], Legend(tuple(meanings.items()))) if files else None


def _from_json(file: Path) -> Iterable[tuple[Value, str]]:
    """["sky", "road"], {"sky": 0}, {"0": "sky"}, {"sky": "#87ceeb"} or {"sky": [135, 206, 235]}."""
    content = json.loads(file.read_bytes())
    if isinstance(content, list) and all(isinstance(name, str) for name in content):
        return enumerate(content)
    if not isinstance(content, dict):
        raise ValueError('write it as {"sky": 0, "road": 1} or {"sky": "#87ceeb", "road": "#808080"}')
    if all(key.isdecimal() and isinstance(name, str) and name[:1] != "#" for key, name in content.items()):
        return [(int(key), name) for key, name in content.items()]
    return [(_value(one), name) for name, given in content.items() for one in _each(given, name)]


def _each(given: Any, name: str) -> list[Any]:
    """Three numbers are a colour, except as the numbers to ignore."""
    if not isinstance(given, list):
        return [given]
    return [given] if len(given) == 3 and isinstance(given[0], int) and loosely(name) != _IGNORE else given


def _from_labelmap(file: Path) -> Iterable[tuple[Value, str]]:
    """CVAT's lines of label:r,g,b:parts:actions."""
    for line in file.read_text(encoding="utf-8-sig").splitlines():
        if line.strip() and not line.lstrip().startswith("#"):
            if not (match := re.match(r"(.*?):\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)", line)):
                raise ValueError(f"the line {line!r} is not like road:128,64,128::")
            yield _value([int(part) for part in match.groups()[1:]]), match[1]


def _from_csv(file: Path) -> Iterable[tuple[Value, str]]:
    """Roboflow's."""
    sheet = read_sheet(file, lambda cells: {"pixel value", "class"} <= set(map(loosely, cells)))
    if sheet is None:
        raise ValueError("it needs the columns Pixel Value and Class")
    value_at, name_at = map(list(map(loosely, sheet.header.cells)).index, ("pixel value", "class"))
    return [(_value(cells[value_at]), cells[name_at]) for _, cells in sheet.rows]


def _value(given: Any) -> Value:
    if isinstance(given, list) and len(given) == 3 and all(part in range(256) for part in given):
        return "#" + bytes(map(int, given)).hex()
    text = str(given).strip().lower()
    if re.fullmatch("#[0-9a-f]{6}", text):
        return text
    if (whole := text.removesuffix(".0")).isdecimal():
        return int(whole)
    raise ValueError(f"{given!r} is neither a whole number from 0 up nor a colour like #87ceeb")
