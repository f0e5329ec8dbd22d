"""Pairs annotations with their images: by name, by split, and in which orientation they were drawn."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ...console import note
from ...errors import InputError, some_of
from ..cache.catalog import remembered
from ..decode import Header, header
from ..folder_names import parsed, split_of_folder
from ..index import SplitName, check_label_file, loosely, nfc, split_named
from ..scan import Folder, stem_of, without_extension

_LISTS = "imagesets"
_REST_OF_TRAINING = "trainval"


@contextmanager
def reading(path: Path, form: str) -> Iterator[None]:
    """Turn any failure to make sense of an annotation file into a message that names it."""
    try:
        check_label_file(path)
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the file.") from None
    except (ValueError, TypeError, LookupError, AttributeError, SyntaxError, RecursionError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{path} is not a valid {form} file: {cause}. Correct it, or export it again.") from None


def split_of_path(path: str | Path, root: Path) -> SplitName | None:
    return _split_of_folders(_folders_of(path, root))


def _folders_of(path: str | Path, root: Path) -> tuple[str, ...]:
    return tuple(filter(None, str(path).removeprefix(str(root)).split(os.sep)[:-1]))  # noqa: PTH206 (Path is slow)


@lru_cache
def _split_of_folders(folders: tuple[str, ...]) -> SplitName | None:
    return next(filter(None, map(split_of_folder, folders)), None)


@lru_cache
def _place(folders: tuple[str, ...]) -> tuple[str, ...]:
    """What the folders of an image and of its annotation have in common: all but the words for their roles."""
    names = ((name, parsed(name)) for name in folders)
    places = (" ".join([said.split or "", *said.rest]).strip() if said.role else name for name, said in names)
    return tuple(split_named(place) or loosely(place) for place in places if place)


def split_of_name(path: Path) -> SplitName | None:
    """As in instances_val2017.json."""
    return next(filter(None, map(split_named, re.findall("[a-z]+", path.stem.lower()))), None)


class Images:
    """The images of a data set by name, and which of them and of their annotations lack the other."""

    def __init__(self, root: Path, paths: list[str]) -> None:
        self.root, self.paths = root, paths
        self._by_place: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._by_ending: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self.described: set[str] = set()
        self._imageless: list[object] = []
        self._unlisted: list[object] = []
        for path in paths:
            place = (*_place(_folders_of(path, root)), stem_of(path))
            self._by_place[place].append(path)
            for ending in {place[-2:], place[-1:]}:
                self._by_ending[ending].append(path)

    def find(self, name: str, annotation: Path, split: SplitName | None) -> str | None:
        """The image that `annotation` means by `name`, which may have folders and any extension, or none."""
        *folders, file = name.replace("\\", "/").split("/")
        place = (*_place((*_folders_of(annotation, self.root), *folders)), without_extension(file))
        found = self._by_place.get(place) or self._ending_in(place[-2:], split) or self._ending_in(place[-1:], split)
        if len(found) > 1:
            for ending in ([file], [*folders[-1:], file]):
                found = [path for path in found if path.endswith(os.sep.join(["", *ending]))] or found  # noqa: PTH118
        if len(found) > 1:
            raise InputError(f"{annotation} could describe any of {some_of(found, 3)}. Give them different names.")
        return found[0] if found else None

    def pair(self, annotation: object, image: str | None, splits: list[SplitName | None]) -> list[SplitName | None]:
        """The splits that an annotation counts in: none if it lacks its image, or the lists leave it out."""
        if image is None:
            self._imageless.append(annotation)
            return []
        self.described.add(image)
        if not splits:
            self._unlisted.append(annotation)
        return splits

    def report_skipped(self) -> None:
        if self._imageless and not self.described:
            raise InputError(
                f"None of the annotations has its image: {some_of(self._imageless, 3)}. "
                "Give the folder that holds both, and name each mask or XML file like its image."
            )
        bare = [image for image in self.paths if image not in self.described]
        for skipped, kind in (
            (self._imageless, "annotations without an image"),
            (self._unlisted, "annotations that no list in ImageSets names"),
            (bare, "images without an annotation"),
        ):
            if skipped and self.described:
                note(f"Left out {kind} ({len(skipped):,}): {some_of(skipped, 3)}.")

    def _ending_in(self, ending: tuple[str, ...], split: SplitName | None) -> list[str]:
        paths = self._by_ending.get(ending, [])
        return [path for path in paths if not split or split_of_path(path, self.root) in (split, None)]


class SplitLists:
    """VOC's ImageSets/KIND/train.txt and its like. Each holds for the files around its ImageSets folder."""

    def __init__(self, tree: Folder, kind: str) -> None:
        self.root = tree.path
        self._listed: dict[Path, dict[str, list[SplitName | None]]] = {}
        for file in tree.files_ending(".txt"):
            sets = file.parent.parent if loosely(file.parent.name) == kind else file.parent
            split = split_named(file.stem)
            if loosely(sets.name) == _LISTS and (split or loosely(file.stem) == _REST_OF_TRAINING):
                listed = self._listed.setdefault(sets.parent, defaultdict(list))
                with reading(file, "image list"):
                    for line in file.read_text(encoding="utf-8-sig").splitlines():
                        listed[without_extension(line.strip().replace("\\", "/"))].append(split)

    def splits(self, annotation: Path, stem: str) -> list[SplitName | None]:
        """Empty if there are lists and none names it. Without lists its folders decide."""
        base = next((top for top in annotation.parents if top in self._listed), None) if self._listed else None
        if base is None:
            return [split_of_path(annotation, self.root)]
        within = nfc("/".join([*annotation.relative_to(base).parts[1:-1], stem]))
        named = self._listed[base].get(within) or self._listed[base].get(nfc(stem), [])
        return list(dict.fromkeys(filter(None, named))) or (["train"] if named else [])


class Photo(NamedTuple):
    path: str
    shape: tuple[int, int]  # Upright.
    orientation: int
    fits_upright: bool  # Whether its labels have the shape of the upright image,
    fits_sideways: bool  # and of that image on its side.

    @property
    def is_labelled_as_stored(self) -> bool | None:
        """None where the shape cannot tell, as of a photo that is upside down or square."""
        return self.fits_sideways if self.orientation >= 5 and self.fits_upright != self.fits_sideways else None


def read_headers(paths: Sequence[str]) -> list[Header | None]:
    return [found and (tuple(found[0]), found[1]) for found in remembered(paths, "headers", header)]


def turns_of_labels(photos: Sequence[Photo]) -> list[int]:
    """The orientation that brings each photo's labels upright. Those that cannot tell follow the others."""
    told = {photo.is_labelled_as_stored for photo in photos} - {None}
    doubtful = [photo.path for photo in photos if photo.orientation > 1 and photo.is_labelled_as_stored is None]
    if doubtful and len(told) != 1:
        note(
            f"EXIF turns {len(doubtful):,} of the images, whose labels are taken to be drawn on them upright: "
            f"{some_of(doubtful, 3)}. If your labelling tool showed them otherwise, remove their EXIF orientation."
        )
    return [photo.orientation if photo.is_labelled_as_stored or told == {True} else 1 for photo in photos]
