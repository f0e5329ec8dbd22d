"""A run folder's files, and how they are written and read."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import InputError, is_out_of_memory
from ..formats import VERSION, check_version
from ..recipe import Recipe, write_recipe

RECIPE, CONFIG, WEIGHTS = "recipe.toml", "config.json", "model.safetensors"
HISTORY, METRICS, SPLIT = "history.csv", "metrics.json", "split.json"
# Only an unfinished run has these.
REQUEST, CHECKPOINT, INVENTORY = "request.json", "checkpoint.safetensors", "inventory.txt"
STUDY = "study.json"
PARTIAL = ".partial"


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


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=indent) + "\n")


def write_versioned(path: Path, content: dict[str, Any], indent: int | None = 2) -> None:
    """What `read_json` reads."""
    write_json(path, {"format_version": VERSION, **content}, indent)


def save_recipe(path: Path, recipe: Recipe) -> None:
    with replacing(path) as partial:
        write_recipe(recipe, partial)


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
