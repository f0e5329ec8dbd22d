"""Small facts that cost a pass over many files, kept in the cache until one of the files changes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .catalog import pack, unpack
from .entries import CATALOG, Lease, entry_for
from .threads import map_in_threads


def remembered(paths: Sequence[str], purpose: str, read: Callable[[str], Any]) -> list[Any]:
    """What `read` says of each file, in JSON's types. None is not trusted to last: that file is read again."""
    if not paths:
        return []
    facts = cached_json(entry_for(paths, purpose), lambda: list(map_in_threads(read, paths)))
    return [read(path) if fact is None else fact for path, fact in zip(paths, facts, strict=True)]


def cached_json(entry: Path, compute: Callable[[], Any]) -> Any:
    """What the cache's `entry` holds; it is computed and stored if need be."""
    stored = unpack(entry / CATALOG)
    facts = stored[0] if stored else compute()
    with suppress(OSError, NotImplementedError):  # The second: a file system without locks.
        lease = Lease(entry)  # It also marks the entry as recently used.
        if not stored:
            lease.write_catalog(pack(facts))
    return facts
