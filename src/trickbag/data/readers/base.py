"""What a reader is, what it is given, and how its samples become an index."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from ...console import note
from ...errors import InputError, some_of
from ..annotations.boxes import RawAnnotation, fit_to_images
from ..annotations.files import Images
from ..annotations.legend import Legend
from ..annotations.mask_search import mask_files, photos_in, several_masks
from ..annotations.samples import Annotated
from ..folder_names import parsed, split_of_folder
from ..index import DataOptions, Index, Sample, evenly_spaced, loosely
from ..scan import Folder, scan, stem_of

METADATA = "metadata.csv"
_FILES_TRIED = 50
_HEAD_BYTES = 4096
_FORMATS = (
    ("YOLO's format", ".txt", re.compile(rb"\A\W*\d+(\.0+)?([ \t,]+-?[\d.]+(e[-+]\d+)?){4}")),
    ("LabelMe's format", ".json", re.compile(rb'"(shapes|imagePath|imageData)"\s*:')),
)


class Reader(Protocol):
    layout: str  # As in "read as Pascal VOC boxes".
    task: str

    def matches(self, data: "DataPath") -> bool:
        """Whether this is its data. It is asked only if the user has named no other task."""

    def read(self, data: "DataPath") -> Index:
        """`labelled_index` or `annotated_index` makes one from samples."""


class DataPath:
    """The file or folder that the user gave. All readers share one look at its contents."""

    def __init__(self, path: Path, options: DataOptions, legend: Legend | None) -> None:
        self.path, self.options, self.legend = path, options, legend
        self.parsed: dict[str, Any] = {}  # What a reader wants to keep between `matches` and `read`.

    @cached_property
    def tree(self) -> Folder:
        return scan(self.path) if self.path.is_dir() else Folder(self.path)

    @cached_property
    def masks(self) -> list[str]:
        return mask_files(self.tree)

    @cached_property
    def photos(self) -> list[str]:
        return photos_in(self.tree, self.masks)

    @cached_property
    def class_folders(self) -> set[str]:
        """The names of the folders that look like classes, unless half of their photos have masks."""
        names = {*map(loosely, _class_like_folders(self.tree, set(self.photos)))}
        # LabelMe's converters put folders of previews beside JPEGImages/.
        are_classes = len(names) > 1 and "jpegimages" not in names and 2 * len(self.masks) < len(self.photos)
        return names if are_classes else set()

    @property
    def has_metadata(self) -> bool:
        return any(file.name.lower() == METADATA for file in self.tree.all_other_files())

    @property
    def looks_like_classes(self) -> bool:
        """Whether it has labels of whole images, and the user has named no task."""
        return not self.options.task and bool(self.has_metadata or self.class_folders)

    def is_about_boxes(self, described: int, classes: set[str]) -> bool:
        """From how many images have boxes, and of what. Class folders win unless the boxes contradict them."""
        if self.options.task or self.options.masks or self.has_metadata or not described:
            return bool(self.options.task and described)
        if not self.class_folders:
            return True
        if 2 * described > len(self.photos) and classes and self.class_folders.isdisjoint(map(loosely, classes)):
            raise InputError(
                f"{self.path} has boxes of {some_of(sorted(classes), 3)}, and folders that could be classes: "
                f"{some_of(sorted(self.class_folders), 3)}. Choose with --task detect or --task classify."
            )
        note("Taking the labels from the names of the folders. For the annotation files' boxes, add --task detect.")
        return False


def labelled_index(data: DataPath, samples: list[Sample], root: Path | None = None) -> Index:
    """Of images with one label each. Without a `root`, it is the deepest folder that holds all their paths."""
    left_out = data.options.ignored_among({sample.label for sample in samples})
    kept = [sample for sample in samples if sample.label not in left_out]
    if not kept:
        raise InputError(f"{data.path} has no labelled images. Give each image a label.")
    folders = [root] if root else sorted(map(Path, {sample.path.rpartition(os.sep)[0] + os.sep for sample in samples}))
    root = root or Path(os.path.commonpath(folders))
    # A table's images may lie all over the machine, and not everything between them is data.
    scattered = tuple(folders) if len(root.parts) <= 2 or Path.home().is_relative_to(root) else ()
    excluded = tuple(sample.path for sample in samples if sample.label in left_out)
    return Index(root, "", kept, sorted({sample.label for sample in kept}), excluded=excluded, scattered=scattered)


def annotated_index(data: DataPath, samples: Sequence[Annotated], expected: str, legend: Legend | None = None) -> Index:
    """Of images with boxes or masks. `expected` completes "the folder has no"."""
    if not any(sample.present for sample in samples):
        refuse_unread_formats(data.tree)
        raise InputError(f"{data.path} has no {expected}.")
    first: dict[tuple[str, str | None], Annotated] = {}
    for sample in samples:
        if (other := first.setdefault((sample.path, sample.split), sample)) is not sample:
            twice = f"{sample.path} is described twice, in {other.annotation} and in {sample.annotation}. Keep one."
            raise InputError(several_masks(sample.path, other.annotation, sample.annotation) if legend else twice)
    tests = [sample for sample in samples if sample.split == "test"]
    if tests and not any(sample.present for sample in tests):
        note("Left out the test images, which have no labels. `trickbag predict` can label them.")
        samples = [sample for sample in samples if sample.split != "test"]
    sizes = Counter(label for sample in samples for label in sample.present)
    classes = [label for label in legend.classes if label in sizes] if legend else sorted(sizes)
    rarest = (replace(sample, label=min(sample.present, key=sizes.__getitem__, default="")) for sample in samples)
    return Index(data.path, "", list(rarest), classes, legend=legend)


def box_index(data: DataPath, annotations: list[RawAnnotation], images: Images) -> Index:
    images.report_skipped()
    left_out = data.options.ignored_among({box.label for each in annotations for box in each.boxes})
    kept = [each._replace(boxes=[box for box in each.boxes if box.label not in left_out]) for each in annotations]
    expected = "boxes. Detection needs Pascal VOC .xml files or COCO .json files in the folder, with their images"
    return annotated_index(data, fit_to_images(kept), expected)


def refuse_unread_formats(tree: Folder, other_way: str = "") -> None:
    """Refuse images that each have a file of labels: NAME.txt or NAME.jpg.json for NAME.jpg."""
    if not tree.all_other_files():
        return
    stems = set(map(stem_of, tree.all_images()))
    fix = f"Export boxes as COCO or Pascal VOC, and outlines as PNG masks.{other_way}"
    for name, suffix, pattern in _FORMATS:
        sidecars = [file for file in tree.files_ending(suffix) if stem_of(file.stem) in stems]
        for file in evenly_spaced(sidecars, _FILES_TRIED):
            if pattern.search(_head(file)):
                raise InputError(f"{file} is in {name}, which trickbag does not read. {fix}")
    for folder in tree.walk():
        if (said := parsed(folder.name)).role == "labels" and not said.subject and not folder.has_images():
            for file in folder.all_other_files():
                if file.suffix.lower() != ".xml" and stem_of(file.stem) in stems:
                    raise InputError(f"{file} holds labels in a format that trickbag does not read. {fix}")


def _head(file: Path) -> bytes:
    with suppress(OSError), file.open("rb") as opened:
        return opened.read(_HEAD_BYTES)
    return b""


def _class_like_folders(folder: Folder, photos: set[str]) -> set[str]:
    """The names at the first level where the photos fork into folders that are no splits."""
    inner = [sub for sub in folder.folders if not photos.isdisjoint(sub.all_images())]
    if len(inner) == 1 and parsed(inner[0].name).role == "images" and len(folder.folders) > 1:
        return set()  # images/ beside annotations/
    if len(inner) > 1 and not all(split_of_folder(sub.name) for sub in inner):
        has_own_layout = all(any(parsed(part.name).is_just_images for part in sub.folders) for sub in inner)
        return set() if has_own_layout else {sub.name for sub in inner}
    return {name for sub in inner for name in _class_like_folders(sub, photos)}
