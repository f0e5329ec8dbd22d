"""The options that say how to read data which could be read in two ways."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..errors import InputError, some_of
from .index import loosely, nfc


@dataclass(frozen=True)
class DataOptions:
    task: str | None = None
    masks: str | None = None
    group_column: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    inherited: frozenset[str] = frozenset()  # Values from a trained model, which other data need not have.

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> "DataOptions":
        return cls(**{field.name: options[field.name] for field in fields(cls) if options.get(field.name)})

    def ignored_among(self, classes: Collection[str]) -> set[str]:
        """The classes that --ignore names."""
        unknown = [
            name for name in self.ignore if name not in self.inherited and loosely(name) not in map(loosely, classes)
        ]
        if unknown:
            raise InputError(f"--ignore {unknown[0]} cannot apply: the classes are {some_of(sorted(classes), 20)}.")
        exact = {nfc(name) for name in self.ignore}
        return exact & {*classes} | {name for name in classes if loosely(name) in map(loosely, exact - {*classes})}
