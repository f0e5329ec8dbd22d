"""Show and clear the cache."""

from typing import Any

from rich.filesize import decimal as in_units

from ...console import counted
from ...errors import InputError
from .entries import (
    LIMIT,
    Entry,
    cache_folder,
    chosen_limit,
    entries_folder,
    list_entries,
    size_limit,
    whole_cache_lock,
)


def cache_status(clear: bool = False) -> dict[str, Any]:
    """What the cache holds, after removing with `clear` every entry that no running process uses."""
    is_default = chosen_limit() is None
    before = _filled_entries()
    if clear and list_entries():
        try:
            with whole_cache_lock():
                for entry in list_entries():
                    if not entry.is_in_use():
                        entry.remove()
        except OSError as error:
            raise InputError(f"Cannot clear {entries_folder()}: {error.strerror}. Check its permissions.") from None
    entries = _filled_entries() if clear else before
    gone = [entry for entry in before if not entry.path.exists()] if clear else []
    used = sum(entry.size for entry in entries)
    return {
        "path": str(cache_folder()),
        "bytes": used,
        "limit": size_limit(used),
        "limit_is_default": is_default,
        "entries": len(entries),
        "entries_in_use": sum(entry.is_in_use() for entry in entries),
    } | ({"removed_entries": len(gone), "removed_bytes": sum(entry.size for entry in gone)} if clear else {})


def describe_cache(result: dict[str, Any]) -> list[str]:
    lines = [f"Cache: {result['path']}"]
    if "removed_entries" in result:
        lines.append(
            f"Removed {counted(result['removed_entries'], 'entry', 'entries')}, {in_units(result['removed_bytes'])}."
        )
    in_use = f", {result['entries_in_use']:,} in use by a running process" if result["entries_in_use"] else ""
    origin = f"half of the disk's room; {LIMIT} sets another" if result["limit_is_default"] else f"from {LIMIT}"
    return [
        *lines,
        f"Holds {in_units(result['bytes'])} in {counted(result['entries'], 'entry', 'entries')}{in_use}.",
        f"Limit: {in_units(result['limit'])} ({origin}).",
    ]


def _filled_entries() -> list[Entry]:
    return [entry for entry in list_entries() if entry.size]
