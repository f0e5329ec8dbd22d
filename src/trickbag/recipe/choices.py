"""A recipe in the making: who set each value decides what happens when it cannot apply."""

import os
from collections.abc import Mapping
from typing import Any

from ..errors import InputError, did_you_mean, user_path
from .files import read_recipe
from .options import OPTIONS, Recipe, parse_option, spell
from .presets import PRESETS

_PLAIN = Recipe()
DATA = "data"  # Like an option, the data is given with the command and outranks a file.


class Choices:
    """Values in order of rank: options, then a recipe file, then a preset, then the planner's suggestions."""

    def __init__(
        self,
        options: Mapping[str, Any],
        recipe: str | os.PathLike[str] | None = None,
        held: Mapping[str, Any] | None = None,
    ) -> None:
        """`held` values were settled earlier, and rank as a file's do."""
        self.options = {
            name: parse_option(name, value)
            for name, value in options.items()
            if value is not None or name not in OPTIONS
        }
        self.preset_name, from_file = _open(recipe)
        self.preset, self.from_file = PRESETS[self.preset_name], {**from_file, **(held or {})}
        self.given = self.from_file | self.options
        self.values = self.preset | self.given
        self.notes: list[str] = []
        if self["time"] and "epochs" in self.options and "time" not in self.options:
            self.force("time", None, "--epochs sets the run's length", overridden_by="epochs")
        for length in ("time", "epochs"):
            if length in self.options or self["time"]:
                self.force("pace", None, "the run has a length of its own", overridden_by=length)
        if self["time"]:
            self.force("epochs", None, "--time sets the run's length", overridden_by="time")
            del self.values["epochs"]

    def __getitem__(self, name: str) -> Any:
        return self.values.get(name, getattr(_PLAIN, name))

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def suggest(self, **values: Any) -> None:
        """Set the options that are still open."""
        self.values = values | self.values

    def force(self, name: str, value: Any, because: str, *, overridden_by: str | None = None) -> None:
        """Only `value` can apply. The user's other value is refused, and a preset's is dropped with a note.

        A file's value also gives way where an option, `overridden_by`, is what keeps it from applying.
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
