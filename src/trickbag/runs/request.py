"""What was asked for, stored from a run's first moment so that `resume` can ask for it again."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..recipe import Request, flag, read_recipe
from ..recipe.options import MAY_CHANGE, READING, parse_options, spell
from .folder import RECIPE, REQUEST, read_json, reading, write_versioned

_STUDIED = ("tricks", "vary", "ladder")  # Not the seeds: a study can be given more.


def read_request(folder: Path) -> Request:
    with reading(folder / REQUEST):
        stored = read_json(folder / REQUEST)
        stored |= {key: parse_options(stored[key]) for key in ("from_file", "options")}
        return Request(**stored)


def write_request(folder: Path, request: Request) -> None:
    write_versioned(folder / REQUEST, {key: value for key, value in vars(request).items() if key != "defaults"})


def conflicts(request: Request, folder: Path) -> list[str]:
    """Why this is not a request for the unfinished work in `folder`; empty if it is."""
    earlier = read_request(folder)
    if bool(earlier.study) != bool(request.study):
        return [f"it is a {'study' if earlier.study else 'training run'}"]
    found = [f"its data is {earlier.data}"] if earlier.data != request.data else []
    if (folder / RECIPE).exists() and not differences(read_recipe(folder / RECIPE), request.given):
        return found
    found += [f"its recipe is {earlier.preset}"] if earlier.preset != request.preset else []
    found += [f"it has another {flag(name)}" for name in _STUDIED if earlier.study.get(name) != request.study.get(name)]
    return found + differences(earlier.given, request.given, request.may_change)


def stored_reading(folder: Path) -> dict[str, Any]:
    """The options that the data was read with, if the run has come that far."""
    recipe = read_recipe(folder / RECIPE) if (folder / RECIPE).exists() else {}
    return {name: recipe[name] for name in READING if name in recipe}


def differences(earlier: Mapping[str, Any], now: Mapping[str, Any], ignored: Sequence[str] = MAY_CHANGE) -> list[str]:
    def shown(values: Mapping[str, Any], name: str) -> str:
        return spell(name, values[name]) if name in values else f"{flag(name)} unset"

    names = [name for name in {**earlier, **now} if name not in ignored and earlier.get(name) != now.get(name)]
    return [f"it has {shown(earlier, name)}, not {shown(now, name)}" for name in names]


def refuse_changed_recipe_file(folder: Path, trained_with: Mapping[str, Any]) -> None:
    # A run with a time budget rewrites its length when it ends.
    length = ("time", "pace", "epochs", "warmup_epochs") if "time" in trained_with else ()
    in_file = read_recipe(folder / RECIPE) if (folder / RECIPE).exists() else trained_with
    if changed := differences(trained_with, in_file, (*MAY_CHANGE, *length)):
        raise InputError(
            f"{folder / RECIPE} was edited, and the run cannot change its settings halfway: {'; '.join(changed)}. "
            "Undo the edit, or train a new run with this file as its --recipe."
        )
