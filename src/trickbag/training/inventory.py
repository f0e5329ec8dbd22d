"""A list of a run's inputs, so that a resumed run, or another rank, can tell that it has the same data."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ..errors import InputError, some_of
from ..formats import VERSION
from ..runs.folder import INVENTORY, reading, replacing

Inventory = Callable[[], Iterable[tuple[str, bytes]]]


def checksum(inventory: Inventory) -> int:
    total = 0
    for name, content in inventory():
        total = zlib.crc32(_line(name, content), total)
    return total


def write_inventory(folder: Path, inventory: Inventory) -> None:
    with replacing(folder / INVENTORY) as partial, partial.open("wb") as file:
        file.write(b"format_version %d\n" % VERSION)
        file.writelines(_line(name, content) for name, content in inventory())


def refuse_changed_data(folder: Path, inventory: Inventory) -> None:
    with reading(folder / INVENTORY):
        before = dict(_entries((folder / INVENTORY).read_bytes().splitlines(keepends=True)[1:]))
    now = dict(_entries(_line(name, content) for name, content in inventory()))
    changes = {
        "missing or unreadable": [name for name in before if name not in now],
        "new": [name for name in now if name not in before],
        "with another content, label or split": [name for name in now if before.get(name, now[name]) != now[name]],
    }
    listed = "; ".join(f"{how}: {some_of(names, 3)}" for how, names in changes.items() if names) or "another order"
    raise InputError(
        f"The data has changed since {folder} was started ({listed}). Put it back as it was, or train a new run."
    )


def _line(name: str, content: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(content), name.encode("unicode_escape"))


def _entries(lines: Iterable[bytes]) -> Iterator[tuple[str, bytes]]:
    return ((line[9:-1].decode("unicode_escape"), line[:8]) for line in lines)
