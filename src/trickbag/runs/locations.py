"""Paths in the files that people share, which must not name the user, and how they are found again."""

import getpass
import hashlib
import os
from contextlib import suppress
from pathlib import Path

from ..data.cache.entries import cache_folder


def shareable(path: str | Path, folder: Path) -> str:
    """The way to `path` from `folder` or from the home folder. If both name the user, only its last part."""
    path, home = Path(path), Path.home().resolve()
    private = {"home", "users", home.name.casefold()}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        private.add(getpass.getuser().casefold())
    ways = [f"~/{path.relative_to(home).as_posix()}"] if path.is_relative_to(home) else []
    with suppress(ValueError):  # Windows has no way from one drive to another.
        ways.insert(0, Path(os.path.relpath(path, folder.resolve())).as_posix())
    return next((way for way in ways if private.isdisjoint(way.casefold().split("/")[:-1])), path.name)


def remember(key: str, path: Path) -> None:
    """Keep a path on this machine alone, for a file that may move away from what it refers to."""
    with suppress(OSError):
        _record(key).parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        _record(key).write_bytes(os.fsencode(path.resolve()))


def recall(key: str) -> Path | None:
    with suppress(OSError, ValueError):
        if (path := Path(os.fsdecode(_record(key).read_bytes()))).is_absolute() and path.exists():
            return path
    return None


def _record(key: str) -> Path:
    return cache_folder() / "locations" / hashlib.sha256(key.encode()).hexdigest()[:32]
