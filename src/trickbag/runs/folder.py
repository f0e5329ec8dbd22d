"""A run folder's files, and how they are written and read."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import InputError, is_out_of_memory
from ..formats import VERSION, check_version
from ..recipe import Recipe, write_recipe
from ..recipe.options import PATHS
from .locations import shareable

RECIPE, CONFIG, WEIGHTS = "recipe.toml", "config.json", "model.safetensors"
HISTORY, METRICS, SPLIT = "history.csv", "metrics.json", "split.json"
# Only an unfinished run has these.
REQUEST, CHECKPOINT, INVENTORY = "request.json", "checkpoint.safetensors", "inventory.txt"
STUDY = "study.json"
OWN_FILES = {REQUEST, RECIPE, INVENTORY, CHECKPOINT, CONFIG, WEIGHTS, HISTORY, METRICS, SPLIT, STUDY}
OWN_FILES |= {"report.html", "report.json", "predictions.csv", "design.json", "best.toml", "effects.csv"}
PARTIAL = ".partial"
_WRITTEN_IN_PART = re.compile(rf"\.(?P<name>.+)\.\d+\{PARTIAL}")


def numbered(name: str, number: int) -> str:
    """Names to try in turn, until one is free."""
    return name if number == 1 else f"{name}-{number}"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` only when it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file)  # Or a power cut could leave the new name without its content.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def partial_folder(path: Path) -> Iterator[Path]:
    """A folder beside `path` for as long as that is being written."""
    folder = path.with_name(f".{path.name}.0{os.getpid()}{PARTIAL}")
    folder.mkdir(exist_ok=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


@contextmanager
def making(folder: Path) -> Iterator[None]:
    """Make a folder and its parents. The new ones that are still empty at the end are removed again."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for path in new:
            with suppress(OSError):
                path.rmdir()


def partial_files(folder: Path, names: Collection[str] = OWN_FILES) -> list[Path]:
    """What `replacing` left of these files, if its process was killed."""
    found = ((path, _WRITTEN_IN_PART.fullmatch(path.name)) for path in folder.glob(f".*{PARTIAL}"))
    return [path for path, match in found if match and match["name"] in names]


def weights_digest(path: Path) -> bytes:
    """Of a run's weights, or of a file."""
    with (path / WEIGHTS if path.is_dir() else path).open("rb") as weights:
        return hashlib.file_digest(weights, "sha256").digest()


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=indent) + "\n")


def write_versioned(path: Path, content: dict[str, Any], indent: int | None = 2) -> None:
    """What `read_json` reads."""
    write_json(path, {"format_version": VERSION, **content}, indent)


def save_recipe(path: Path, recipe: Recipe, is_final: bool = True) -> None:
    """Until it `is_final`, its paths stay absolute: an unfinished run may be moved, and is not for sharing."""
    local = {name: value for name in PATHS if (value := getattr(recipe, name)) and Path(value).is_absolute()}
    shared: dict[str, Any] = {name: shareable(value, path.parent) for name, value in local.items() if is_final}
    with replacing(path) as partial:
        write_recipe(replace(recipe, **shared), partial)


def read_json(path: Path, advice: str = "") -> dict[str, Any]:
    """A stored file's content, less its format version, which is checked."""
    with reading(path, advice):
        content = json.loads(path.read_text())
        check_version(content.pop("format_version"), str(path))
    return content


@contextmanager
def reading(path: Path, advice: str = "") -> Iterator[None]:
    """Turn any failure to make sense of a stored file into a message that names it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = str(error).strip().splitlines() or [type(error).__name__]
        message = f"{path} is missing, damaged or not written by trickbag ({cause[0]}). {advice}"
        raise InputError(message.rstrip()) from error
