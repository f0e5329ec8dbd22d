"""Which folder a run or a study gets, and that only one process writes to it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from ..console import note
from ..errors import InputError
from .folder import CHECKPOINT, INVENTORY, METRICS, PARTIAL, RECIPE, REQUEST, STUDY, numbered
from .request import Request

_LOCK = ".lock"
_WORTH_NOTHING = {_LOCK, REQUEST, RECIPE, INVENTORY}


class Taken(InputError):
    """The folder is not free for this request."""


@contextmanager
def claiming(
    out: str | os.PathLike[str] | None, name: str, data_root: Path, request: Request, carries_on: bool
) -> Iterator[Path]:
    """A new folder, or the one where this same request was left unfinished.

    Without `out`, that is the first free name under runs/; an unfinished one counts only with `carries_on`.
    """
    with ExitStack() as held:
        for folder in _default_folders(name, data_root) if out is None else [Path(out).expanduser()]:
            if folder.resolve().is_relative_to(data_root.resolve()):
                raise InputError(f"{folder} lies in the data folder, which is never written to. Choose another --out.")
            if out is None and _contents(folder) and (not carries_on or (folder / STUDY).exists()):
                continue
            with suppress(Taken) if out is None else ExitStack():
                held.enter_context(_claiming(folder, request))
                break
        yield folder


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process dies, however it dies."""
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise Taken(f"Another process is working in {folder}. Wait for it, or choose another --out.") from None
    try:
        for left_by_a_kill in folder.glob(f".*{PARTIAL}"):
            left_by_a_kill.unlink()
        yield
    finally:
        with suppress(OSError):  # Windows does not delete an open file.
            (folder / _LOCK).unlink()
        lock.release()


def is_unfinished(folder: Path) -> bool:
    return (folder / REQUEST).exists() and not (folder / METRICS).exists()


def remove_checkpoint(folder: Path) -> None:
    for name in (CHECKPOINT, INVENTORY, REQUEST):
        (folder / name).unlink(missing_ok=True)


@contextmanager
def _claiming(folder: Path, request: Request) -> Iterator[None]:
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    _refuse_if_used(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with holding(folder):
            _refuse_if_used(folder)
            if not is_unfinished(folder):
                request.write(folder)
            elif conflicts := request.conflicts(folder):
                raise Taken(
                    f"{folder} holds other unfinished work, and is never overwritten: {'; '.join(conflicts)}. "
                    f"Carry it on with `trickbag resume {folder}`, choose another --out, or delete it."
                )
            elif request.study:
                request.write(folder)
            with _giving_up_on_failure(folder):
                yield
    finally:
        for path in made:
            with suppress(OSError):  # Unless it is empty.
                path.rmdir()


@contextmanager
def _giving_up_on_failure(folder: Path) -> Iterator[None]:
    """A failure before anything was learnt leaves nothing behind. An interrupted run stays, to be resumed."""
    try:
        yield
    except KeyboardInterrupt:
        note(f"To carry on: trickbag resume {folder}")
        raise
    except Exception:
        if _contents(folder) <= _WORTH_NOTHING:
            (folder / RECIPE).unlink(missing_ok=True)
            remove_checkpoint(folder)
        raise


def _refuse_if_used(folder: Path) -> None:
    if _contents(folder) and not is_unfinished(folder):
        raise Taken(f"{folder} already exists, and is never overwritten. Choose another --out, or delete it.")


def _contents(folder: Path) -> set[str]:
    if not folder.is_dir():
        return {folder.name} if folder.exists() else set()
    return {path.name for path in folder.iterdir() if path.name != _LOCK and not path.match(f".*{PARTIAL}")}


def _default_folders(name: str, data_root: Path) -> Iterator[Path]:
    root = data_root.resolve()
    runs = root.parent / "runs" if Path.cwd().is_relative_to(root) else Path("runs")
    return (runs / numbered(name, number) for number in count(1))
