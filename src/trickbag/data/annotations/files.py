"""Finds the image and the split that an annotation belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

from ...errors import InputError, some_of
from ..index import Split, loosely, nfc, split_named
from ..limits import check_label_file
from ..scan import IMAGE_EXTENSIONS, Folder

IMAGE_FOLDERS = frozenset({"images", "image", "imgs", "img", "jpegimages", "img_dir"})
LABEL_FOLDERS = frozenset(
    {"annotations", "annotation", "labels", "label", "ann_dir", "masks", "mask", "segmentationclass"}
    | {"gt", "ground_truth", "groundtruth"}
)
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


def files_ending(tree: Folder, suffix: str) -> list[Path]:
    return [file for file in tree.all_other_files() if file.suffix.lower() == suffix]


def split_of_folder(name: str) -> Split | None:
    """Also with a year, as in train2017."""
    return split_named(name.rstrip("0123456789"))


def split_of_path(path: PurePath, root: PurePath) -> Split | None:
    return next(filter(None, map(split_of_folder, path.relative_to(root).parts[:-1])), None)


def split_of_name(path: PurePath) -> Split | None:
    """As in instances_val2017.json."""
    return next(filter(None, map(split_named, re.findall("[a-z]+", path.stem.lower()))), None)


def without_extension(name: str) -> str:
    return nfc(name.rpartition(".")[0] if name.lower().endswith(IMAGE_EXTENSIONS) else name)


class Images:
    """The images of a data set, by name."""

    def __init__(self, root: Path, paths: Iterable[str]) -> None:
        self.root, self.paths = root, list(paths)
        self._by_stem: dict[str, list[PurePath]] = defaultdict(list)
        self._by_place: dict[tuple[str, ...], list[PurePath]] = defaultdict(list)
        for path in map(PurePath, self.paths):
            self._by_stem[nfc(path.stem)].append(path)
            self._by_place[*self._place(path.relative_to(root).parts[:-1]), nfc(path.stem)].append(path)

    def find(self, name: str, annotation: Path, split: Split | None) -> str | None:
        """The image that `annotation` means by `name`, which may have folders and any extension, or none."""
        *folders, file = name.replace("\\", "/").split("/")
        stem = without_extension(file)
        beside = self._place([*annotation.relative_to(self.root).parts[:-1], *folders])
        found = self._by_place.get((*beside, stem)) or [
            path for path in self._by_stem.get(stem, []) if not split or split_of_path(path, self.root) in (split, None)
        ]
        for ending in ([file], [*folders[-1:], file]):
            found = [path for path in found if list(path.parts[-len(ending) :]) == ending] or found
        if len(found) > 1:
            raise InputError(f"{annotation} could describe any of {some_of(found, 3)}. Give them different names.")
        return str(found[0]) if found else None

    @staticmethod
    def _place(folders: Iterable[str]) -> list[str]:
        """What the folders of an image and of its annotation have in common."""
        return [name for name in map(loosely, folders) if name not in IMAGE_FOLDERS and name not in LABEL_FOLDERS]


class SplitLists:
    """VOC's ImageSets/KIND/train.txt and its like. Each holds for the files around its ImageSets folder."""

    def __init__(self, tree: Folder, kind: str) -> None:
        self.root = tree.path
        self._listed: dict[Path, dict[str, list[Split | None]]] = {}
        for file in files_ending(tree, ".txt"):
            sets = file.parent.parent if loosely(file.parent.name) == kind else file.parent
            split = split_named(file.stem)
            if loosely(sets.name) == _LISTS and (split or loosely(file.stem) == _REST_OF_TRAINING):
                listed = self._listed.setdefault(sets.parent, defaultdict(list))
                with reading(file, "image list"):
                    for line in file.read_text(encoding="utf-8-sig").splitlines():
                        listed[without_extension(line.strip().replace("\\", "/"))].append(split)

    def splits(self, annotation: Path, stem: str) -> list[Split | None]:
        """Empty if there are lists and none names it. Without lists its folders decide."""
        base = next((folder for folder in annotation.parents if folder in self._listed), None)
        if base is None:
            return [split_of_path(annotation, self.root)]
        within = nfc("/".join([*annotation.relative_to(base).parts[1:-1], stem]))
        named = self._listed[base].get(within) or self._listed[base].get(nfc(stem), [])
        return list(dict.fromkeys(filter(None, named))) or (["train"] if named else [])
