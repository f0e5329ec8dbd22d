"""Finds the files that a table lists, also where it was written on another system or omits extensions."""

# A Path for each row would be slow.
# ruff: noqa: PTH110, PTH113, PTH118, PTH208

import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..index import loosely, nfc
from ..scan import stem_of, without_extension
from .columns import PATH_NAMES, columns_named
from .sheet import Sheet


class FileFinder:
    def __init__(self, base: Path) -> None:
        self._base = os.fspath(base)
        self._prefixes: dict[str, str] = {}  # Of the folders that have been listed, by their spelling in the table.
        self._files: dict[str, str] = {}  # Each path maps to itself, so that it is in memory once.
        self._loose_listings: dict[str, dict[str, list[str]]] = {}

    def find(self, listed: str) -> str | None:
        return self._in_listing(listed) or self._in_listing(listed.replace("\\", "/")) or self._search(listed)

    def _in_listing(self, listed: str) -> str | None:
        """One listing of a folder is far quicker than a question to the disk for each row."""
        folder, slash, name = listed.rpartition("/")
        if (prefix := self._prefixes.get(folder + slash)) is None:
            prefix = self._prefixes[folder + slash] = os.path.join(self._absolute(folder + slash), "")
            with suppress(OSError, ValueError), os.scandir(prefix) as entries:
                self._files |= {entry.path: entry.path for entry in entries if entry.is_file()}
        return self._files.get(prefix + name)

    def _search(self, listed: str) -> str | None:
        found = self._match(self._absolute(listed.replace("\\", "/")))
        return found if found and os.path.isfile(found) else None

    def _absolute(self, listed: str) -> str:
        return os.path.normpath(os.path.join(self._base, listed))

    def _match(self, path: str) -> str | None:
        """The one existing path that differs only in case, Unicode form or a left-out extension."""
        if path in self._loose_listings or os.path.exists(path):
            return path
        above, name = os.path.split(path)
        if not name or (parent := self._match(above)) is None:
            return None
        matches = self._loose_listing(parent).get(loosely(name), [])
        if len(matches) > 1:
            matches = [match for match in matches if nfc(name) in (nfc(match), without_extension(match))]
        return os.path.join(parent, matches[0]) if len(matches) == 1 else None

    def _loose_listing(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._loose_listings:
            listing = self._loose_listings[folder] = defaultdict(list)
            with suppress(OSError):
                for name in os.listdir(folder):
                    for key in {loosely(name), loosely(without_extension(name))}:
                        listing[key].append(name)
        return self._loose_listings[folder]


def files_of_rows(sheet: Sheet, paths: Collection[str]) -> list[str | None]:
    """For a table beside the data, which of `paths` each row means: by its name if that is unique, else by its path."""
    finder, by_stem = FileFinder(sheet.path.parent), defaultdict(list)
    for path in paths:
        by_stem[stem_of(path)].append(path)
    listed = sheet.columns[columns_named(sheet.header.cells, PATH_NAMES)[0]]
    found = (same[0] if len(same := by_stem.get(stem_of(name), [])) == 1 else finder.find(name) for name in listed)
    return [path if path in paths else None for path in found]
