"""The cache's entries on disk: which are trickbag's, which are in use, and which go when room is needed.

A process takes a lease on an entry before it touches it. A lease is a locked file, so it ends with its process
however that dies. Leases are taken, and entries removed, under one lock for the whole cache.
"""

import hashlib
import os
import re
import shutil
import uuid
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import PIL
from filelock import BaseFileLock, FileLock
from platformdirs import user_cache_path
from rich.filesize import decimal as in_units

from ...errors import InputError
from ..index import Location

PIXELS, GROWING_PIXELS, CATALOG, BUILD_LOCK = "pixels", "pixels.partial", "catalog.npz", "build.lock"
LIMIT = "TRICKBAG_CACHE_LIMIT"

_LAYOUT = 3  # Raise it when a decoder, the resizing, the search for copies or the files change.
_LEASE = ".lease"
_OWN_FILES = {PIXELS, GROWING_PIXELS, CATALOG, BUILD_LOCK}
_SPARE_BYTES = 2 * 10**9  # Of the disk, for checkpoints and everything else; a tenth of a small disk.


def cache_folder() -> Path:
    """`TRICKBAG_CACHE` if set, else the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("TRICKBAG_CACHE"):
        return Path(chosen).expanduser().absolute()
    return user_cache_path("trickbag", appauthor=False)


class NoRoom(Exception):
    """The message completes "as ...", and gives the fix."""


class Entry(NamedTuple):
    path: Path
    size: int
    last_used: float

    def is_in_use(self) -> bool:
        for lease in self.path.glob(f"*{_LEASE}"):
            try:
                with FileLock(lease, timeout=0):
                    pass
            except OSError:  # Held, or not ours to tell.
                return True
            lease.unlink(missing_ok=True)
        return False

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def entries_folder() -> Path:
    return cache_folder() / "images"


def entry_for(paths: Sequence[Location], *settings: object) -> Path:
    """The entry of these files as they are now."""
    key = hashlib.blake2b(repr((_LAYOUT, PIL.__version__, *settings)).encode(), digest_size=16)
    for path in paths:
        if not isinstance(path, str):
            key.update(ascii((str(path), path.version())).encode())
            continue
        try:
            status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files is slow)
            identity = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError:  # The decoder will name it.
            identity = 0, 0, 0
        key.update(b"%b\0%x %x %x\0" % (path.encode(errors="surrogatepass"), *identity))
    return entries_folder() / key.hexdigest()


def whole_cache_lock() -> BaseFileLock:
    return FileLock(entries_folder() / ".trickbag.lock")


def list_entries() -> list[Entry]:
    """Least recently used first. The folder may hold other things, so both names and contents must be ours."""
    found = []
    for path in entries_folder().glob("[0-9a-f]" * 32):
        with suppress(OSError):
            sizes = {file.name: file.stat().st_size for file in os.scandir(path)}
            others = sizes.keys() - _OWN_FILES
            if sizes and all(name.endswith(_LEASE) for name in others) and not path.is_symlink():
                stamp = path / CATALOG  # An entry without one was never finished, and goes first.
                found.append(Entry(path, sum(sizes.values()), stamp.stat().st_mtime if CATALOG in sizes else 0))
    return sorted(found, key=lambda entry: entry.last_used)


def chosen_limit() -> int | None:
    if not (text := os.environ.get(LIMIT, "").strip()):
        return None
    if not (match := re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.lower())):
        raise InputError(f"{LIMIT} is {text!r}. Give a size such as 50GB, 500MB or 1.5TB, or 0 for no cache.")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def size_limit(used: int) -> int:
    """By default, half of what the disk would have free without the cache."""
    chosen = chosen_limit()
    return (_disk_usage()[1] + used) // 2 if chosen is None else chosen


def usable_disk_space() -> int:
    total, free = _disk_usage()
    return free - min(_SPARE_BYTES, total // 10)


def _disk_usage() -> tuple[int, int]:
    folder = entries_folder()
    usage = shutil.disk_usage(next(path for path in (folder, *folder.parents) if os.path.exists(path)))  # noqa: PTH110
    return usage.total, usage.free


class Lease:
    """The right to use an entry, which is made if need be. It ends when this object does."""

    def __init__(self, entry: Path) -> None:
        self.entry = entry
        entry.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = FileLock(entry / f"{uuid.uuid4().hex}{_LEASE}", thread_local=False)
        with whole_cache_lock():
            with suppress(FileNotFoundError):
                os.utime(entry / CATALOG)
            if (limit := chosen_limit()) is not None:
                _shrink_to(limit)
            entry.mkdir(exist_ok=True)
            lock.acquire()
        weakref.finalize(self, _end_lease, lock)

    def reserve(self, name: str, size: int) -> None:
        """Make one of the entry's files `size` bytes long, evicting others if that makes it fit, or raise NoRoom.

        Other processes count it at that length from now on, so that together they keep to the limit too.
        """
        path = self.entry / name
        with whole_cache_lock():
            entries = list_entries()
            used = sum(entry.size for entry in entries)
            limit, growth = size_limit(used), size - (path.stat().st_size if path.exists() else 0)
            over_limit, over_disk = used + growth - limit, growth - usable_disk_space()
            evicted, freed = _oldest_idle(entries, max(over_limit, over_disk))
            if over_limit > freed:
                busy = ", of which the rest is in use" if size <= limit else ""
                raise NoRoom(
                    f"they need about {in_units(size)} and the cache's limit is {in_units(limit)}{busy}. "
                    f"{LIMIT} sets it"
                )
            if over_disk > freed:
                raise disk_nearly_full()
            for entry in evicted:
                entry.remove()
            with path.open("ab") as file:
                file.truncate(size)

    def write_catalog(self, content: bytes) -> None:
        """If it cannot be written, the next start reads the files again."""
        with suppress(OSError, NoRoom):
            (self.entry / CATALOG).unlink(missing_ok=True)
            self.reserve(CATALOG, len(content))
            (self.entry / CATALOG).write_bytes(content)


def disk_nearly_full() -> NoRoom:
    return NoRoom(f"the disk of {cache_folder()} has no room for them. TRICKBAG_CACHE chooses another folder")


def _end_lease(lock: BaseFileLock) -> None:
    path = Path(lock.lock_file)
    with suppress(OSError):
        lock.release()
        path.unlink(missing_ok=True)


def _shrink_to(limit: int) -> None:
    """The limit may have been lowered. An entry that alone is above it goes first."""
    entries = sorted(list_entries(), key=lambda entry: entry.size <= limit)
    for entry in _oldest_idle(entries, sum(entry.size for entry in entries) - limit)[0]:
        entry.remove()


def _oldest_idle(entries: list[Entry], wanted: int) -> tuple[list[Entry], int]:
    """Entries to evict, and their bytes: `wanted` of them if it can be done, and all that were left unfinished."""
    chosen, freed = [], 0
    for entry in entries:
        if (freed < wanted or not entry.last_used) and not entry.is_in_use():
            chosen.append(entry)
            freed += entry.size
    return chosen, freed
