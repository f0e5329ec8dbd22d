"""Tells boxes and masks from class folders, so that neither is ever trained as the other."""

from contextlib import suppress
from itertools import islice

from ...console import note
from ...errors import InputError, some_of
from ..folder_names import parsed, split_of_folder
from ..folders import METADATA
from ..index import Sample, loosely
from ..scan import Folder
from .mask_search import look_like_masks
from .sources import Sources
from .unread import refuse_unread_formats
from .voc import voc_files

_FILES_TRIED = 20


def recognise(sources: Sources) -> str:
    """The task that a folder's layout speaks for."""
    tree, masks = sources.tree, sources.masks
    if any(file.name.lower() == METADATA for file in tree.all_other_files()):
        return "classify"
    if masks or tree.files_ending(".xml", ".json"):
        photos = set(sources.photos)
        folders = {*map(loosely, _class_like_folders(tree, photos))}
        # LabelMe's converters put folders of previews beside JPEGImages/.
        if len(folders) > 1 and "jpegimages" not in folders and 2 * len(masks) < len(photos):
            _weigh_boxes(sources, folders)
        elif any(voc_files(tree)) or sources.coco:
            if masks:
                raise InputError(f"{tree.path} has both boxes and masks. Choose with --task detect or --task segment.")
            return "detect"
        elif masks:
            return "segment"
    refuse_unread_formats(tree, " If the folders are classes, add --task classify.")
    return "classify"


def without_masks(samples: list[Sample], masks: list[str], is_asked_for: bool) -> list[Sample]:
    """Class folders' images, less the masks among them. Masks alone are a class only if the task `is_asked_for`."""
    if not look_like_masks(masks):
        return samples
    are_masks = set(masks)
    with_photos = {sample.label for sample in samples if sample.path not in are_masks}
    if not is_asked_for and (alone := sorted({sample.label for sample in samples} - with_photos)):
        raise InputError(
            f"The folder {some_of(alone)} would be a class, but seems to hold masks. Move it away, or add "
            "--task segment to train on the masks, or --task classify if it is a class."
        )
    left_out = {sample.path for sample in samples if sample.path in are_masks and sample.label in with_photos}
    if left_out:
        note(f"Left out masks among the images ({len(left_out):,}): {some_of(sorted(left_out), 3)}.")
    return [sample for sample in samples if sample.path not in left_out]


def _class_like_folders(folder: Folder, photos: set[str]) -> set[str]:
    """The names at the first level where the photos fork into folders that are no splits."""
    inner = [sub for sub in folder.folders if not photos.isdisjoint(sub.all_images())]
    if len(inner) == 1 and parsed(inner[0].name).role == "images" and len(folder.folders) > 1:
        return set()  # images/ beside annotations/
    if len(inner) > 1 and not all(split_of_folder(sub.name) for sub in inner):
        has_own_layout = all(any(parsed(part.name).is_just_images for part in sub.folders) for sub in inner)
        return set() if has_own_layout else {sub.name for sub in inner}
    return {name for sub in inner for name in _class_like_folders(sub, photos)}


def _weigh_boxes(sources: Sources, folders: set[str]) -> None:
    """Folders are classes unless most of their images have boxes, and these have other classes."""
    tree, xml_count = sources.tree, len(sources.tree.files_ending(".xml"))
    described = 0
    classes: set[str] = set()
    with suppress(InputError, LookupError, TypeError):  # Among class folders a damaged file does not matter.
        for _, root in islice(voc_files(tree), _FILES_TRIED):
            described = xml_count
            classes.update(element.text or "" for element in root.findall("object/name"))
        if len(tree.files_ending(".json")) <= _FILES_TRIED:  # More are sidecars, one for each image.
            for _, content in sources.coco:
                described += len(content["images"])
                classes.update(str(category["name"]) for category in content["categories"])
    if 2 * described > len(sources.photos) and classes and folders.isdisjoint(map(loosely, classes)):
        raise InputError(
            f"{tree.path} has boxes of {some_of(sorted(classes), 3)}, and folders that could be classes: "
            f"{some_of(sorted(folders), 3)}. Choose with --task detect or --task classify."
        )
    if described:
        note("Taking the labels from the names of the folders. For the annotation files' boxes, add --task detect.")
