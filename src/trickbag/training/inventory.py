"""A list of a run's inputs, so that a resumed run, or another rank, can tell that it has the same data."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ..data.dataset import StoredSplit
from ..data.index import Index, Sample
from ..distributed import World
from ..errors import InputError, some_of
from ..formats import VERSION
from ..runs.folder import INVENTORY, reading, replacing

# Each input's name, and bytes that change when its content, its label or its split does.
Entries = Iterable[tuple[str, bytes]]


def take_inventory(inventory: Callable[[], Entries], folder: Path, world: World, earlier: int | None) -> int:
    """Returns its checksum. A new run's inventory is written; a resumed run's must have the `earlier` checksum."""
    written = world.on_main(lambda: _write(folder, inventory())) if earlier is None else None
    found = written if written is not None and world.is_main else checksum(inventory())
    if len(set(world.all_gather(found))) > 1:
        raise InputError("The ranks do not all see the same images. Give each the same copy of the data.")
    if earlier not in (None, found):
        changes = world.on_main(lambda: _changes(folder, inventory()))
        raise InputError(
            f"The data has changed since {folder} was started ({changes}). Put it back as it was, or train a new run."
        )
    return found


def read_stored_split(folder: Path, index: Index, world: World) -> StoredSplit:
    """A resumed run keeps the split that it began with, whatever today's rules would make of its data."""
    lines = set(world.on_main(lambda: _read(folder)))

    def split_of(sample: Sample, digest: bytes) -> str | None:
        entries = ((index.relative(sample), digest + sample.checksum_input(split)) for split in ("train", "val"))
        return next(
            (split for split, line in zip(("train", "val"), _lines(entries), strict=True) if line in lines), None
        )

    return split_of


def checksum(entries: Entries, write: Callable[[bytes], object] | None = None) -> int:
    total = 0
    for line in _lines(entries):
        total = zlib.crc32(line, total)
        if write:
            write(line)
    return total


def _write(folder: Path, entries: Entries) -> int:
    with replacing(folder / INVENTORY) as partial, partial.open("wb") as file:
        file.write(b"format_version %d\n" % VERSION)
        return checksum(entries, file.write)


def _read(folder: Path) -> list[bytes]:
    with reading(folder / INVENTORY):
        return (folder / INVENTORY).read_bytes().splitlines(keepends=True)[1:]


def _changes(folder: Path, entries: Entries) -> str:
    before, now = _by_name(_read(folder)), _by_name(_lines(entries))
    changes = {
        "missing or unreadable": [name for name in before if name not in now],
        "new": [name for name in now if name not in before],
        "with another content, label or split": [name for name in now if before.get(name, now[name]) != now[name]],
    }
    return "; ".join(f"{how}: {some_of(names, 3)}" for how, names in changes.items() if names) or "another order"


def _lines(entries: Entries) -> Iterator[bytes]:
    return (b"%08x %s\n" % (zlib.crc32(content), name.encode("unicode_escape")) for name, content in entries)


def _by_name(lines: Iterable[bytes]) -> dict[str, bytes]:
    return {line[9:-1].decode("unicode_escape"): line[:8] for line in lines}
