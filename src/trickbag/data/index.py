"""The list of labelled images that every reader gives, the options that it is read with, and its limits."""

import os
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, runtime_checkable

from rich.filesize import decimal as in_units

from ..errors import InputError, some_of
from ..tasks import DEFAULT_TASK

if TYPE_CHECKING:
    from .annotations.legend import Legend

SplitName = Literal["train", "val", "test"]
_Item = TypeVar("_Item")

_SPLIT_NAMES: dict[str, SplitName] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}
MAX_PIXELS = 178_000_000  # Just under Pillow's own limit, which other code may lift.
MAX_CLASSES = 100_000
MAX_LABEL_FILE = 2 * 10**9


@runtime_checkable
class ImageSource(Protocol):
    """An image that is not a file of its own, such as a row of a table or a member of an archive. `str` names it."""

    def read(self) -> Any:
        """An image file's bytes, a PIL image or an array. It is called from several threads."""

    def version(self) -> str:
        """It must change when the picture does, since the cache goes by it."""


Location = str | ImageSource
"""A file's path, or a source."""


@dataclass(frozen=True, slots=True)
class Sample:
    path: str  # absolute; with a `source`, any name of its own below the data's root
    label: str  # the class name, in NFC
    split: SplitName | None = None
    group: str | None = None
    source: ImageSource | None = None

    @property
    def image(self) -> Location:
        return self.source or self.path

    @property
    def labels(self) -> tuple[str, ...]:
        """Every class in the image."""
        return (self.label,)

    @property
    def can_be_scored(self) -> bool:
        return bool(self.labels)

    @property
    def signature(self) -> str:
        """What two images with the same labels have in common, wherever in the frame these lie."""
        return self.label

    def may_copy(self, other: "Sample") -> bool:
        return True

    def checksum_input(self, split: str) -> bytes:
        """It changes when the labels or the split do."""
        return ascii((split, self.label)).encode()


@dataclass(frozen=True)
class Index:
    root: Path  # the data folder; for a CSV, the deepest folder that holds all its images
    name: str  # names the default run folder
    samples: list[Sample]  # in a fixed order, each file once per split
    classes: list[str]  # sorted, over all splits
    ignored: dict[str, int] = field(default_factory=dict)  # files that are not images, counted by extension
    task: str = DEFAULT_TASK
    layout: str = "class folders"  # what its reader is called
    legend: "Legend | None" = None  # what the values in masks mean
    masks: str | None = None  # what --masks chose, as it is stored
    excluded: tuple[str, ...] = ()  # the paths of the images that --ignore left out
    scattered: tuple[Path, ...] = ()  # The folders of a CSV's images, if `root` holds much else.

    @property
    def folders(self) -> tuple[Path, ...]:
        """What is never written to."""
        return self.scattered or (self.root,)

    def relative(self, sample: Sample | str) -> str:
        """The sample's path within the data, the same on every system."""
        return (sample if isinstance(sample, str) else sample.path).removeprefix(self._prefix).replace(os.sep, "/")

    @cached_property
    def _prefix(self) -> str:
        return str(self.root).rstrip(os.sep) + os.sep


def nfc(text: str) -> str:
    """macOS writes accents decomposed and other systems composed; names must compare equal."""
    return unicodedata.normalize("NFC", text)


def loosely(name: str) -> str:
    """A key under which names that a person would call the same are equal."""
    return nfc(name).strip().casefold()


def split_named(name: str) -> SplitName | None:
    return _SPLIT_NAMES.get(loosely(name))


def evenly_spaced(items: Sequence[_Item], at_most: int) -> Sequence[_Item]:
    return items[:: -(-len(items) // at_most) or 1]


def check_class_count(count: int, source: Path) -> None:
    if count > MAX_CLASSES:
        raise InputError(
            f"{source} has {count:,} classes, and the limit is {MAX_CLASSES:,}. "
            "Check that the labels name classes and not single images, or merge the rare classes."
        )


def check_label_file(path: Path) -> None:
    """Call before reading it. Raises OSError as reading would."""
    if (size := path.stat().st_size) > MAX_LABEL_FILE:
        raise InputError(
            f"{path} has {in_units(size)}, and the limit for a label file is {in_units(MAX_LABEL_FILE)}. "
            "Remove the fields that are not needed, or use a part of the data."
        )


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
        known = set(map(loosely, classes))
        if unknown := [name for name in self.ignore if name not in self.inherited and loosely(name) not in known]:
            raise InputError(f"--ignore {unknown[0]} cannot apply: the classes are {some_of(sorted(classes), 20)}.")
        exact = {nfc(name) for name in self.ignore}
        return exact & {*classes} | {name for name in classes if loosely(name) in map(loosely, exact - {*classes})}
