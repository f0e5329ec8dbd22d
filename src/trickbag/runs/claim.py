"""Which folder a run or a study gets, and that only one process writes to it."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from ..console import note
from ..errors import InputError
from ..recipe import Request
from .folder import CHECKPOINT, INVENTORY, METRICS, RECIPE, REQUEST, STUDY, making, numbered, partial_files, read_json
from .request import conflicts, write_request

_LOCK = ".lock"
_SETUP_FILES = {REQUEST, RECIPE, INVENTORY}


class Taken(InputError):
    """The folder is not free for this request."""


@contextmanager
def claiming(
    out: str | os.PathLike[str] | None, name: str, data: Sequence[Path], request: Request, carries_on: bool
) -> Iterator[Path]:
    """A new folder, or the one where this same request was left unfinished.

    Without `out`, that is the first free name under runs/; an unfinished one counts only with `carries_on`.
    """
    with ExitStack() as held:
        for folder in free_names(Path("runs", name), data, "runs") if out is None else [Path(out).expanduser()]:
            refuse_writing_into(data, folder)
            if out is None and _contents(folder) and (not carries_on or (folder / STUDY).exists()):
                continue
            with suppress(Taken) if out is None else ExitStack():
                held.enter_context(_claiming(folder, request))
                break
        yield folder


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Only for a folder that is known to be empty or trickbag's. The lock ends with its process, however that dies."""
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise Taken(f"Another process is working in {folder}. Wait for it, or choose another --out.") from None
    try:
        for left_by_a_kill in partial_files(folder):
            (shutil.rmtree if left_by_a_kill.is_dir() else os.unlink)(left_by_a_kill)
        yield
    finally:
        with suppress(OSError):  # Windows does not delete an open file.
            (folder / _LOCK).unlink()
        lock.release()


def refuse_writing_into(data: Sequence[Path], path: Path) -> None:
    if around := _folder_around(data, path):
        raise InputError(f"{path} lies in the data folder {around}, which is never written to. Choose another --out.")


def _folder_around(folders: Sequence[Path], path: Path) -> Path | None:
    """The outermost."""
    resolved = {folder.resolve() for folder in folders}
    return next((above for above in (*reversed(path.resolve().parents), path.resolve()) if above in resolved), None)


def was_killed_at_the_end(folder: Path) -> bool:
    """Whether a run has written its metrics and has yet to remove its request. Other programs use both names too."""
    return _is_readable(folder / METRICS, "steps") and _is_readable(folder / REQUEST, "preset")


def is_unfinished(folder: Path) -> bool:
    return (folder / REQUEST).exists() and not (folder / METRICS).exists()


def remove_checkpoint(folder: Path) -> None:
    for name in (CHECKPOINT, INVENTORY, REQUEST):
        (folder / name).unlink(missing_ok=True)


@contextmanager
def _claiming(folder: Path, request: Request) -> Iterator[None]:
    _refuse_if_used(folder)
    with making(folder), holding(folder):
        _refuse_if_used(folder)
        if is_unfinished(folder) and (reasons := conflicts(request, folder)):
            raise Taken(
                f"{folder} holds other unfinished work, and is never overwritten: {'; '.join(reasons)}. "
                f"Carry it on with `trickbag resume {folder}`, choose another --out, or delete it."
            )
        if request.study or not is_unfinished(folder):  # A study may have been given more seeds.
            write_request(folder, request)
        with _giving_up_on_failure(folder):
            yield


@contextmanager
def _giving_up_on_failure(folder: Path) -> Iterator[None]:
    """A failure before anything was learnt leaves nothing behind. An interrupted run stays, to be resumed."""
    try:
        yield
    except KeyboardInterrupt:
        note(f"To carry on: trickbag resume {folder}")
        raise
    except Exception:
        if _contents(folder) <= _SETUP_FILES:
            (folder / RECIPE).unlink(missing_ok=True)
            remove_checkpoint(folder)
        raise


def _refuse_if_used(folder: Path) -> None:
    if _contents(folder) and not (is_unfinished(folder) and _is_readable(folder / REQUEST, "preset")):
        raise Taken(f"{folder} already exists, and is never overwritten. Choose another --out, or delete it.")


def _contents(folder: Path) -> set[str]:
    if not folder.is_dir():
        return {folder.name} if folder.exists() else set()
    lock = [folder / _LOCK] if (folder / _LOCK).is_file() and not _has_text(folder / _LOCK) else []
    return {path.name for path in {*folder.iterdir()} - {*lock, *partial_files(folder)}}


def _has_text(path: Path) -> bool:
    with suppress(OSError):
        return path.stat().st_size > 0
    return False


def _is_readable(path: Path, key: str) -> bool:
    with suppress(InputError):
        return key in read_json(path)
    return False


def free_names(path: Path, data: Sequence[Path], beside_the_data: str = "") -> Iterator[Path]:
    """`path` and its numbered successors. If it lies in the data, they lie beside that instead."""
    around = _folder_around(data, path)
    parent = around.parent / beside_the_data if around else path.parent
    return (parent / numbered(path.name, number) for number in count(1))
