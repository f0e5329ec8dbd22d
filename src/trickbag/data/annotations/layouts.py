"""Tells boxes and masks from class folders, and reads them into an index."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ...console import note
from ...errors import InputError, some_of
from ..folders import METADATA
from ..index import loosely
from ..limits import check_class_count
from ..scan import Folder
from .boxes import fit_to_images
from .coco import coco_files, read_coco
from .files import IMAGE_FOLDERS, LABEL_FOLDERS, Images, files_ending, split_of_folder
from .legend import IGNORED, Legend
from .masks import mask_files, read_masks
from .omissions import Omissions
from .samples import Annotated, AnnotatedIndex
from .voc import read_voc, voc_files

_INSTANCE_MASKS = "segmentationobject"
_MOST_JSON_FILES_TRIED = 20  # More are sidecars, one for each image.
_EXPECTED = {
    "detect": "boxes. Detection needs Pascal VOC .xml files or COCO .json files in the folder, with their images",
    "segment": "masks. Segmentation needs images/ beside masks/, or VOC's JPEGImages/ beside SegmentationClass/",
}


def recognise(tree: Folder) -> str:
    """The task that a folder's layout speaks for. What can be read as class folders is classification."""
    if any(file.name.lower() == METADATA for file in tree.all_other_files()):
        return "classify"
    masks = mask_files(tree)
    if not (masks or files_ending(tree, ".xml") or files_ending(tree, ".json")):
        return "classify"
    photos = set(_photos(tree, masks))
    folders = {*map(loosely, _class_like_folders(tree, photos))}
    # LabelMe's converters put folders of previews beside JPEGImages/.
    if len(folders) > 1 and "jpegimages" not in folders and 2 * len(masks) < len(photos):
        if files_ending(tree, ".xml") or _has_coco_file(tree):
            note("Taking the labels from the names of the folders. For the annotation files' boxes, add --task detect.")
        return "classify"
    has_boxes = any(voc_files(tree)) or any(coco_files(tree))
    if has_boxes and masks:
        raise InputError(f"{tree.path} has both boxes and masks. Choose with --task detect or --task segment.")
    return "detect" if has_boxes else "segment" if masks else "classify"


def note_unread_labels(tree: Folder) -> None:
    """Of a folder that is read as class folders, say what looks like boxes or masks."""
    if masks := mask_files(tree):
        note(f"Reading {len(masks):,} files as images that look like masks: {some_of(masks, 3)}.")
        return
    for folder in tree.walk():
        words = {sub: {*re.findall("[a-z]+", sub.name.lower())} for sub in folder.folders}
        for sub in words if any(each & IMAGE_FOLDERS for each in words.values()) else ():
            if words[sub] & LABEL_FOLDERS and sub.has_images():
                note(f"Reading {sub.path} as a class. For segmentation, name the folders images/ and masks/.")
                return
            if words[sub] == {"labels"} and files_ending(sub, ".txt"):
                note(f"YOLO's text files, as in {sub.path}, are not read. Export the boxes as COCO or Pascal VOC.")
                return


def read_annotated(tree: Folder, name: str, task: str, legend: Legend | None = None) -> AnnotatedIndex:
    """`legend` says what masks mean where the data does not."""
    images, omitted = Images(tree.path, _photos(tree, mask_files(tree))), Omissions()
    samples: Sequence[Annotated]
    if task == "detect":
        samples = fit_to_images(read_voc(tree, images, omitted) + read_coco(tree, images, omitted))
    else:
        samples, legend = read_masks(tree, images, omitted, legend)
    omitted.report(images.paths)
    if not any(sample.present for sample in samples):
        raise InputError(f"{tree.path} has no {_EXPECTED[task]}.")
    _refuse_repeats(samples)
    tests = [sample for sample in samples if sample.split == "test"]
    if tests and not any(sample.present for sample in tests):
        note("Left out the test images, which have no labels. `trickbag predict` can label them.")
        samples = [sample for sample in samples if sample.split != "test"]

    sizes = Counter(label for sample in samples for label in sample.present)
    classes = [label for label in legend.classes if label in sizes] if legend else sorted(sizes)
    check_class_count(len(classes), tree.path)
    if legend and len(classes) > IGNORED:
        raise InputError(f"The masks in {tree.path} have {len(classes):,} classes, and the limit is {IGNORED}.")
    samples = [replace(sample, label=min(sample.present, key=sizes.__getitem__, default="")) for sample in samples]
    return AnnotatedIndex(tree.path, name, list(samples), classes, {}, task=task, legend=legend)


def _has_coco_file(tree: Folder) -> bool:
    with suppress(InputError):  # Among class folders a damaged file does not matter.
        return len(files_ending(tree, ".json")) <= _MOST_JSON_FILES_TRIED and any(coco_files(tree))
    return False


def _photos(tree: Folder, masks: list[str]) -> list[str]:
    instances = (folder for folder in tree.walk() if loosely(folder.name) == _INSTANCE_MASKS)
    others = {*masks, *(image.path for folder in instances for image in folder.all_images())}
    return [image.path for image in tree.all_images() if image.path not in others]


def _class_like_folders(folder: Folder, photos: set[str]) -> set[str]:
    """The names at the first level where the photos fork into folders that are no splits."""
    inner = [sub for sub in folder.folders if any(image.path in photos for image in sub.all_images())]
    if any(loosely(sub.name) in IMAGE_FOLDERS for sub in inner) and len(inner) == 1 and len(folder.folders) > 1:
        return set()  # images/ beside annotations/
    named = {sub.name for sub in inner if not split_of_folder(sub.name)}
    if named and len(inner) > 1:
        has_own_layout = all(any(loosely(part.name) in IMAGE_FOLDERS for part in sub.folders) for sub in inner)
        return set() if has_own_layout else {sub.name for sub in inner}
    return {name for sub in inner for name in _class_like_folders(sub, photos)}


def _refuse_repeats(samples: Sequence[Annotated]) -> None:
    first: dict[tuple[str, str | None], Annotated] = {}
    for sample in samples:
        if (other := first.setdefault((sample.path, sample.split), sample)) is not sample:
            raise InputError(
                f"{sample.path} is described twice, in {other.source} and in {sample.source}. Keep one of them."
            )
