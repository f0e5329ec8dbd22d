"""What was asked for, stored from a run's first moment so that `resume` can ask for it again."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..recipe import Choices, flag, read_recipe
from ..recipe.options import MAY_CHANGE, NAME_OR_RUN, PATHS, READING, STUDY_MAY_CHANGE, parse_option, spell
from .folder import RECIPE, REQUEST, read_json, reading, write_versioned

_STUDIED = ("tricks", "vary", "ladder")  # Not the seeds: a study can be given more.


@dataclass(frozen=True)
class Request:
    data: str
    preset: str
    from_file: dict[str, Any]
    options: dict[str, Any]
    study: dict[str, Any] = field(default_factory=dict)  # The arguments of `ablate`.

    @classmethod
    def of(cls, data: str, choices: Choices, **study: Any) -> "Request":
        return cls(data, choices.preset_name, _anchored(choices.from_file), _anchored(choices.options), study)

    @classmethod
    def read(cls, folder: Path) -> "Request":
        with reading(folder / REQUEST):
            stored = read_json(folder / REQUEST)
            stored |= {key: parsed(stored[key]) for key in ("from_file", "options")}
            return cls(**stored)

    def write(self, folder: Path) -> None:
        write_versioned(folder / REQUEST, asdict(self))

    @property
    def may_change(self) -> tuple[str, ...]:
        return STUDY_MAY_CHANGE if self.study else MAY_CHANGE

    @property
    def given(self) -> dict[str, Any]:
        return self.from_file | self.options

    def choices(self) -> Choices:
        return Choices(self.options, self.preset, self.from_file)

    def conflicts(self, folder: Path) -> list[str]:
        """Why this is not a request for the unfinished work in `folder`; empty if it is."""
        earlier = Request.read(folder)
        if bool(earlier.study) != bool(self.study):
            return [f"it is a {'study' if earlier.study else 'training run'}"]
        found = [f"its data is {earlier.data}"] if earlier.data != self.data else []
        given = self.given
        if (folder / RECIPE).exists() and not differences(read_recipe(folder / RECIPE), given):
            return found
        found += [f"its recipe is {earlier.preset}"] if earlier.preset != self.preset else []
        found += [
            f"it has another {flag(name)}" for name in _STUDIED if earlier.study.get(name) != self.study.get(name)
        ]
        return found + differences(earlier.given, given, self.may_change)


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


def parsed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Options that have been through JSON."""
    return {name: parse_option(name, value) for name, value in values.items() if value is not None}


def _anchored(values: dict[str, Any]) -> dict[str, Any]:
    """With absolute paths, since the run may be resumed from another folder."""
    paths = {name: Path(values[name]).expanduser() for name in values.keys() & PATHS}
    is_local = {name: name not in NAME_OR_RUN or (path / "config.json").exists() for name, path in paths.items()}
    return values | {name: str(path.resolve()) for name, path in paths.items() if is_local[name]}
