"""Reads labels and splits from the names of folders, or from the `metadata.csv` files in them."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path

from ...console import note
from ...errors import InputError, some_of
from ..annotations.mask_search import look_like_masks
from ..folder_names import parsed, splits_among
from ..index import DataOptions, Index, Sample, SplitName, loosely, nfc, split_named
from ..scan import FORMAT_NAMES, Folder, stem_of
from ..tables.splits import with_listed_splits
from .base import METADATA, DataPath, labelled_index, refuse_unread_formats
from .table import TABLE_EXTENSIONS, NoHeader, listed_labels, read_table, refuse_geometry

# Split names that are everyday class names too: bus/, train/ and invalid/, valid/.
_LIKELY_CLASSES = ("train", "valid")
_NO_CLASS = re.compile(r"images|data|dataset|(fold|split|shard)[-_ ]?\d+", re.IGNORECASE)


class ClassFolders:
    layout, task = "class folders or their metadata.csv", "classify"

    def matches(self, data: DataPath) -> bool:
        return data.path.is_dir()

    def read(self, data: DataPath) -> Index:
        tree, options = data.tree, data.options
        if not options.task and not data.has_metadata:
            refuse_unread_formats(tree, " If the folders are classes, add --task classify.")
        samples = _without_masks(read_folder(tree, options), data.masks, is_asked_for=bool(options.task))
        others = [file for file in tree.all_other_files() if file.name.lower() != METADATA]
        used = {sample.path for sample in samples} if others else set()
        ignored = Counter(file.suffix.lower() or "(no extension)" for file in others if str(file) not in used)
        return replace(labelled_index(data, samples, data.path), ignored=dict(ignored))


def read_folder(folder: Folder, options: DataOptions) -> list[Sample]:
    if metadata := _metadata_in(folder):
        return _split_by_location(_read_metadata(metadata, folder, options), folder)
    if not folder.has_images():
        raise InputError(
            f"{folder.path} holds no images ({FORMAT_NAMES}). "
            f"Put the images in one sub-folder per class.{_offer_table(folder)}"
        )
    if inner := _wrapped_by(folder):
        note(f"Reading the data in {inner.path}.")
        return read_folder(inner, options)
    if splits := _split_folders(folder):
        samples = [sample for split, inner in splits.items() for sample in _read_split(inner, options, split)]
        _report_leftovers(folder, len(samples))
        return samples
    return _read_classes(folder, options, None)


def _metadata_in(folder: Folder) -> Path | None:
    return next((file for file in folder.other_files if file.name.lower() == METADATA), None)


def _tables_in(folder: Folder) -> list[Path]:
    return [file for file in folder.other_files if file.suffix.lower() in TABLE_EXTENSIONS]


def _named_like_splits(folder: Folder) -> dict[Folder, SplitName]:
    splits = splits_among([sub.name for sub in folder.image_folders()])
    return {sub: splits[sub.name] for sub in folder.folders if sub.name in splits}


def _has_labels(folder: Folder) -> bool:
    return bool(_metadata_in(folder) or folder.image_folders())


def _wrapped_by(folder: Folder) -> Folder | None:
    """The data set inside `folder`, if `folder` is only the extra level that unzipping adds."""
    if len(candidates := folder.image_folders()) != 1 or split_named(candidates[0].name):
        return None
    inner = candidates[0]
    has_splits = any(map(_has_labels, _named_like_splits(inner)))
    has_only_classes = len(folder.folders) == 1 and not inner.images
    if not (_metadata_in(inner) or has_splits or has_only_classes):
        return None
    _report_leftovers(folder, len(inner.all_images()))
    return inner


def _split_folders(folder: Folder) -> dict[SplitName, Folder]:
    """The folder of each split; empty if the sub-folders are classes."""
    if not (named := _named_like_splits(folder)):
        return {}
    first = next(iter(named))
    if others := [sub for sub in folder.image_folders() if sub not in named]:
        if len(named) == 1 and loosely(first.name) in _LIKELY_CLASSES and _looks_like_class(first):
            note(f"Reading {first.path} as a class, like the folders beside it, and not as a split.")
            return {}
        raise InputError(
            f"{folder.path} mixes folders named like splits ({_names(named)}) with "
            f"others ({_names(others)}). For splits, keep only train, val and test there; "
            "for classes, rename or move the folders named like splits." + _offer_table(folder)
        )
    if not any(_has_labels(_without_doubling(sub)) for sub in named):
        raise _no_labels(first, tables_in=folder)
    splits: dict[SplitName, Folder] = {}
    for sub, split in named.items():
        if splits.setdefault(split, sub) is not sub:
            raise InputError(
                f"{folder.path} has two folders for the {split} split: {_names([splits[split], sub])}. "
                "Merge them, or move one away."
            )
    return splits


def _looks_like_class(folder: Folder) -> bool:
    """A split keeps most of its images in sub-folders."""
    if _metadata_in(folder):
        return False
    return 2 * len(folder.images) >= len(folder.all_images())


def _without_doubling(folder: Folder) -> Folder:
    """Unzipping train.zip often gives train/train/."""
    doubled = not folder.images and [sub.name for sub in folder.folders] == [folder.name]
    return folder.folders[0] if doubled and not _metadata_in(folder) else folder


def _read_split(folder: Folder, options: DataOptions, split: SplitName) -> list[Sample]:
    folder = _without_doubling(folder)
    if metadata := _metadata_in(folder):
        return _read_metadata(metadata, folder, options, split)
    if split == "test" and not folder.image_folders():
        note(f"Left out {folder.path}: its images have no labels. `trickbag predict` can label them.")
        return []
    return _read_classes(folder, options, split)


def _read_classes(folder: Folder, options: DataOptions, split: SplitName | None) -> list[Sample]:
    classes = folder.image_folders()
    names = [parsed(sub.name) for sub in classes]
    if not classes or (len(classes) == 1 and names[0].is_just_images):
        raise _no_labels(classes[0] if classes else folder, tables_in=folder)
    if {name.role for name in names} == {"images", "labels"} and not any(name.subject for name in names):
        raise InputError(
            f"{folder.path} holds images and masks, which is segmentation data. "
            "Classification needs one sub-folder per class."
        )

    for sub in classes:
        _refuse_data_within(sub)
    classes = _without_repeated_classes(classes)
    if not options.task:
        _refuse_variants(folder, classes)
    by_target: dict[str, Sample] = {}
    for sub in classes:
        label = nfc(sub.name)
        files = (zip(inner.images, inner.targets, strict=True) for inner in sub.walk())
        for path, target in chain.from_iterable(files):
            first = by_target.setdefault(target, Sample(path, label, split))
            if first.label != label:
                raise InputError(
                    f"{first.path} and {path} are one file, linked into two classes. "
                    "Multi-label data is not supported: remove one link."
                )
    _report_leftovers(folder, len(by_target))
    for table in _tables_in(folder):
        _refuse_contradiction(table, classes)
    if tables := [*_tables_in(folder), *filter(None, map(_metadata_in, classes))]:
        note(f"Taking the labels from the names of the folders, not from {some_of(tables, 3)}.")
    samples = list(by_target.values())
    listed = (with_listed_splits(samples, table) for table in _tables_in(folder) if not split)
    return next(filter(None, listed), samples)


def _inner_names(folder: Folder) -> set[str]:
    """Of the sub-folders, if they hold most of its images."""
    return set() if _looks_like_class(folder) else {loosely(sub.name) for sub in folder.image_folders()}


def _without_repeated_classes(classes: list[Folder]) -> list[Folder]:
    """augmented/cat/ and augmented/dog/ beside cat/ and dog/ do not make augmented a class."""
    names = {loosely(sub.name) for sub in classes}
    inner = {sub: _inner_names(sub) for sub in classes}
    repeats = [
        sub for sub, own in inner.items() if len(own & names) >= max(2, len(own) / 2) and loosely(sub.name) not in own
    ]
    if repeats:
        note(f"Left out folders that hold the same classes again: {some_of([sub.path for sub in repeats])}.")
    return [sub for sub in classes if sub not in repeats]


def _refuse_variants(folder: Folder, classes: list[Folder]) -> None:
    """color/cat/ and grayscale/cat/ look just like cat/indoor/ and dog/indoor/, so the user must tell."""
    inner = {sub: _inner_names(sub) for sub in classes}
    shared = {name for name, count in Counter(chain(*inner.values())).items() if count > 1}
    alike = [sub for sub, own in inner.items() if len(own & shared) >= max(2, len(own) / 2)]
    if len(alike) > max(1, len(classes) / 2):
        raise InputError(
            f"The folders in {folder.path} ({_names(alike)}) each hold the same sub-folders "
            f"({some_of(sorted(shared))}). If those are the classes, give one of the folders as the data, such as "
            f"{alike[0].path}. If the outer folders are the classes, add --task classify."
        )


def _refuse_contradiction(table: Path, classes: list[Folder]) -> None:
    """Large sets come in folders such as images_001 or site-a, with a table that has the real labels."""
    names = [parsed(sub.name) for sub in classes]
    are_parts = all(name.role == "images" and name.subject == names[0].subject for name in names)
    if len(classes) > 1 and (are_parts or _mixes_labels(table, classes)):
        raise InputError(
            f"The folders in {table.parent} ({_names(classes)}) do not seem to be the classes. If the labels are in "
            f"{table.name}, give that file as the data; if the folders are the classes, move it away."
        )


def _mixes_labels(table: Path, classes: list[Folder]) -> bool:
    """Whether the table knows none of the folders as a label, and gives the files of one folder several."""
    labels = listed_labels(table)
    if not labels or not {loosely(sub.name) for sub in classes}.isdisjoint(map(loosely, labels.values())):
        return False
    return any(len({labels.get(stem_of(path)) for path in sub.all_images()} - {None}) > 1 for sub in classes)


def _refuse_data_within(class_folder: Folder) -> None:
    """Sub-folders of a class are pooled, which would train on cat/test/, or take fold1/cat/ for the class fold1."""
    if len(inner := class_folder.image_folders()) < 2:
        return
    if len(named := _named_like_splits(class_folder)) > 1:
        raise InputError(
            f"{class_folder.path} would be a class, but it holds splits ({_names(named)}). Give that folder "
            "if it is the data set; otherwise put the splits on top, as in train/CLASS and val/CLASS."
        )
    if not class_folder.images and _NO_CLASS.fullmatch(class_folder.name):
        raise InputError(
            f"{class_folder.path} would be a class, but it seems to hold classes ({_names(inner)}). Give that folder "
            "if it is the data set, or merge it with the folders beside it; if it is a class, rename it."
        )


def _report_leftovers(folder: Folder, labelled: int) -> None:
    """Name the loose images and the imageless folders beside the folders that were read."""
    loose = [Path(path).name for path in folder.images]
    if len(loose) > labelled:
        raise InputError(
            f"Most images in {folder.path} lie outside any class folder ({some_of(loose, 3)}). "
            f"Move each into the folder of its class.{_offer_table(folder)}"
        )
    if loose:
        note(f"Left out images in {folder.path} that are in no class folder: {some_of(loose)}.")
    if empty := [sub for sub in folder.folders if not sub.has_images()]:
        note(f"Left out folders in {folder.path} that hold no images: {_names(empty)}.")


def _read_metadata(
    metadata: Path, folder: Folder, options: DataOptions, split: SplitName | None = None
) -> list[Sample]:
    try:
        samples = read_table(metadata, options, split)
    except NoHeader as error:
        if not folder.image_folders():
            raise
        raise InputError(f"{error} To take the labels from the folders instead, rename the file.") from None
    listed = {sample.path for sample in samples}
    if unlisted := [path for path in folder.all_images() if path not in listed]:
        note(f"Left out images that {metadata} gives no label: {some_of(unlisted, 3)}.")
    return samples


def _split_by_location(samples: list[Sample], folder: Folder) -> list[Sample]:
    """One `metadata.csv` may cover train/, val/ and test/ without having a split column."""
    if samples[0].split:
        return samples
    location = {path: split for sub, split in _named_like_splits(folder).items() for path in sub.all_images()}
    if not all(sample.path in location for sample in samples):
        return samples
    return [replace(sample, split=location[sample.path]) for sample in samples]


def _no_labels(folder: Folder, tables_in: Folder) -> InputError:
    for table in _tables_in(tables_in) + _tables_in(folder):
        refuse_geometry(table)
    fix = "Put them in one sub-folder per class, or list them in a CSV with the columns path and label."
    return InputError(f"The images in {folder.path} have no labels. {fix}{_offer_table(tables_in)}")


def _offer_table(folder: Folder) -> str:
    tables = _tables_in(folder)
    return f" If the labels are in {some_of(tables, 3)}, give that file as the data." if tables else ""


def _names(folders: Iterable[Folder]) -> str:
    return some_of([folder.name for folder in folders])


def _without_masks(samples: list[Sample], masks: list[str], is_asked_for: bool) -> list[Sample]:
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
