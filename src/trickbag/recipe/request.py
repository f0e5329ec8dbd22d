"""What the user asked for, and the planner's working copy of it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError, did_you_mean, user_path
from . import PRESETS
from .files import read_recipe
from .options import MAY_CHANGE, NAME_OR_RUN, PATHS, STUDY_MAY_CHANGE, Recipe, parse_options, spell

DATA = "data"  # Like an option, the data is given with the command and outranks a recipe file.


@dataclass(frozen=True)
class Request:
    """Values by priority: `options` from the command, `from_file`, the `preset`'s, then the command's `defaults`."""

    data: str = ""
    preset: str = "auto"
    from_file: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    study: dict[str, Any] = field(default_factory=dict)  # The arguments of `ablate`.
    defaults: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(
        cls, options: Mapping[str, Any], recipe: str | os.PathLike[str] | None = None, data: str = ""
    ) -> "Request":
        """`recipe` is a preset's name, a TOML file, or the folder of a run or a study."""
        preset, from_file = _open(recipe)
        request = cls(data, preset, _with_absolute_paths(from_file), _with_absolute_paths(parse_options(options)))
        Draft(request)  # Refuses two lengths for one run.
        return request

    @property
    def given(self) -> dict[str, Any]:
        """What the user set, in either way."""
        return self.from_file | self.options

    @property
    def time(self) -> float | None:
        return Draft(self).time

    @property
    def may_change(self) -> tuple[str, ...]:
        """The options that `resume` takes."""
        return STUDY_MAY_CHANGE if self.study else MAY_CHANGE


if TYPE_CHECKING:
    _RecipeFields = Recipe
else:
    _RecipeFields = object


class Draft(_RecipeFields):
    """A recipe while it is being planned; it never leaves the planner. An unset field reads as `Recipe`'s default."""

    def __init__(self, request: Request) -> None:
        self.options, self.given, self.preset = request.options, request.given, PRESETS[request.preset]
        self.values = request.defaults | self.preset | self.given
        self.notes: list[str] = []
        if self.time and "epochs" in self.options and "time" not in self.options:
            self.force("time", None, "--epochs sets the run's length", overridden_by="epochs")
        for length in ("time", "epochs"):
            if length in self.options or self.time:
                for recorded in ("pace", *{"cached_images"} & self.given.keys()):
                    self.force(recorded, None, "the run has a length of its own", overridden_by=length)
        if "depth" not in self.options and self.model != request.from_file.get("model", self.model):
            self.force("depth", None, "it was for another network", overridden_by="model")
        if self.time:
            self.force("epochs", None, "--time sets the run's length", overridden_by="time")
            del self.values["epochs"]
            self.values = request.defaults | self.values  # Theirs is an estimate.

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            return self.values.get(name, getattr(Recipe, name))

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def suggest(self, **values: Any) -> None:
        """Set the options that are still unset."""
        self.values = values | self.values

    def force(self, name: str, value: Any, because: str, *, overridden_by: str | None = None) -> None:
        """Only `value` can apply. Another is refused if the user set it, and dropped with a note if a preset did.

        A recipe file's value is dropped too if what keeps it from applying, `overridden_by`, is a command's option.
        """
        if name in self.values and self.values[name] != value:
            wanted = spell(name, self.values[name])
            overriding = {*self.options, DATA, *(["model"] if "backbone" in self.options else [])}
            if name in self.options or (name in self.given and overridden_by not in overriding):
                raise InputError(f"{wanted} cannot apply: {because}.")
            if name in self.preset or name in self.given:
                self.notes.append(f"Left out the recipe's {wanted}: {because}.")
        self.values[name] = value

    def shrink(self, name: str, value: float, because: str) -> None:
        if name in self.given or name in self.preset:
            self.notes.append(f"Using {spell(name, value)} in place of {self.values[name]:g}: {because}.")
        self.values[name] = value

    def recipe(self) -> Recipe:
        return Recipe(**self.values)


def _open(recipe: str | os.PathLike[str] | None) -> tuple[str, dict[str, Any]]:
    """A preset's name, and a file's values."""
    path = user_path("auto" if recipe is None else recipe, "a TOML recipe or a run")
    name = os.fspath(recipe or "auto")
    if name.lower() in PRESETS:
        return name.lower(), {}
    for file in (path, path / "recipe.toml", path / "best.toml"):
        if file.is_file():
            return "auto", read_recipe(file)
    raise InputError(
        f"The recipe {name} is not a TOML file, a run, a finished study or one of {', '.join(PRESETS)}."
        + did_you_mean(name, PRESETS)
    )


def _with_absolute_paths(values: dict[str, Any]) -> dict[str, Any]:
    """The run may be resumed from another folder."""
    paths = {name: Path(values[name]).expanduser() for name in values.keys() & PATHS}
    is_local = {name: name not in NAME_OR_RUN or (path / "config.json").exists() for name, path in paths.items()}
    return values | {name: str(path.resolve()) for name, path in paths.items() if is_local[name]}
