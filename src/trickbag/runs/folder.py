"""Where a run goes, and how its files are written."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from ..data.index import Index
from ..errors import InputError

RECIPE, CONFIG, WEIGHTS = "recipe.toml", "config.json", "model.safetensors"
HISTORY, METRICS, SPLIT = "history.csv", "metrics.json", "split.json"


@contextmanager
def new_run_folder(out: str | os.PathLike[str] | None, index: Index) -> Iterator[Path]:
    """Claim a folder that holds no run. If the block fails before a model is saved, give it up again."""
    wanted = _numbered(index) if out is None else [Path(out).expanduser()]
    for folder in wanted:
        if folder.resolve().is_relative_to(index.root.resolve()):
            raise InputError(f"{folder} lies in the data folder, which is never written to. Choose another --out.")
        made = [path for path in (folder, *folder.parents) if not path.exists()]
        if _claim(folder):
            break
    else:
        raise InputError(f"{folder} already exists, and is never overwritten. Choose another --out, or delete it.")
    try:
        yield folder
    except BaseException:
        if not (folder / WEIGHTS).exists():
            for name in (RECIPE, SPLIT):
                (folder / name).unlink(missing_ok=True)
            for path in made:
                if not any(path.iterdir()):
                    path.rmdir()
        raise


def _numbered(index: Index) -> Iterator[Path]:
    root = index.root.resolve()
    runs = root.parent / "runs" if Path.cwd().is_relative_to(root) else Path("runs")
    return (runs / (index.name if number == 1 else f"{index.name}-{number}") for number in count(1))


def _claim(folder: Path) -> bool:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        return False
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / RECIPE).touch(exist_ok=False)  # Of two processes, only one succeeds.
    except FileExistsError:
        return False
    return True


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` only when it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=indent) + "\n")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any failure to make sense of a stored file into a message that names it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error).strip().splitlines() or [type(error).__name__]
        raise InputError(f"{path} is missing, damaged or not written by trickbag ({cause[0]}).") from error
