"""Reads a folder's boxes or masks into an index."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ...console import note
from ...errors import InputError
from ..index import check_class_count
from .boxes import fit_to_images
from .coco import read_coco
from .files import Images
from .legend import IGNORED, Legend
from .mask_search import several_masks
from .masks import read_masks
from .omissions import SkippedFiles
from .samples import Annotated, AnnotatedIndex, Masked
from .sources import Sources
from .unread import refuse_unread_formats
from .voc import read_voc

_EXPECTED = {
    "detect": "boxes. Detection needs Pascal VOC .xml files or COCO .json files in the folder, with their images",
    "segment": "masks. Segmentation needs images/ beside masks/, or VOC's JPEGImages/ beside SegmentationClass/",
}


def read_annotated(sources: Sources, name: str, task: str, legend: Legend | None) -> AnnotatedIndex:
    """`legend` says what masks mean where the data does not."""
    tree = sources.tree
    images, skipped = Images(tree.path, sources.photos), SkippedFiles()
    samples: Sequence[Annotated]
    if task == "detect":
        stated = read_voc(tree, images, skipped) + read_coco(sources.coco, images, skipped)
        left_out = sources.options.ignored_among({box.label for each in stated for box in each.boxes})
        samples = fit_to_images(
            [each._replace(boxes=[box for box in each.boxes if box.label not in left_out]) for each in stated]
        )
    else:
        samples, legend = read_masks(sources, images, skipped, legend)
    skipped.report(images.paths)
    if not any(sample.present for sample in samples):
        refuse_unread_formats(tree)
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
    return AnnotatedIndex(tree.path, name, list(samples), classes, {}, task=task, legend=legend, masks=sources.choice)


def _refuse_repeats(samples: Sequence[Annotated]) -> None:
    first: dict[tuple[str, str | None], Annotated] = {}
    for sample in samples:
        if (other := first.setdefault((sample.path, sample.split), sample)) is not sample:
            if isinstance(sample, Masked):
                raise InputError(several_masks(sample.path, other.source, sample.source))
            raise InputError(
                f"{sample.path} is described twice, in {other.source} and in {sample.source}. Keep one of them."
            )
