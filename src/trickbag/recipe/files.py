"""Recipes as TOML files."""

import tomllib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tomli_w

from ..errors import InputError
from ..formats import VERSION, check_version
from .options import NAME_OR_RUN, PATHS, Recipe, parse_option


def read_recipe(path: Path) -> dict[str, Any]:
    """The options that a file sets. Paths in it are relative to the file."""
    try:
        return _options(tomllib.loads(path.read_text(encoding="utf-8-sig")), path)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f'{path} is not valid TOML: {error}. Write lines like lr = 0.1 or size = "64x96".') from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _options(table: dict[str, Any], path: Path) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        if name == "format_version":
            check_version(value, "This recipe")
        elif isinstance(value, dict):
            raise InputError(f"a recipe has no sections. Remove the [{key}] line.")
        elif name in options:
            raise InputError(f"{key} is set twice. Remove one of them.")
        else:
            options[name] = parse_option(name, value)
    if not options:
        raise InputError("the file sets no option.")
    for name in options.keys() & PATHS:
        beside = path.parent / Path(options[name]).expanduser()
        if name not in NAME_OR_RUN or (beside / "config.json").exists():
            options[name] = str(beside.resolve())
    return options


def write_recipe(recipe: Recipe, path: Path) -> None:
    table: dict[str, Any] = {"format-version": VERSION}
    table |= {name.replace("_", "-"): value for name, value in asdict(recipe).items() if value is not None}
    height, width = recipe.size
    table["size"] = height if height == width else f"{height}x{width}"
    if recipe.pace:
        table["pace"] = " ".join(map(str, recipe.pace))
    path.write_text(tomli_w.dumps(table), encoding="utf-8")
