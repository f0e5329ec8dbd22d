"""Pascal VOC: one XML file of boxes for each image."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from itertools import islice
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from ...errors import InputError
from ..annotations.boxes import RawAnnotation, make_box, rotated
from ..annotations.files import Images, SplitLists, reading, split_of_path
from ..annotations.samples import Box
from ..index import Index
from ..scan import Folder
from .base import DataPath, box_index

_FILES_TRIED = 20


class PascalVoc:
    layout, task = "Pascal VOC boxes", "detect"

    def matches(self, data: DataPath) -> bool:
        files, roots = data.tree.files_ending(".xml"), list[Element]()
        # Among class folders, a damaged file does not matter.
        with suppress(InputError) if files and data.looks_like_classes else nullcontext():
            roots.extend(root for _, root in islice(_voc_files(data.tree), _FILES_TRIED))
        classes = {element.text or "" for root in roots for element in root.findall("object/name")}
        return data.is_about_boxes(len(files) if roots else 0, classes)

    def read(self, data: DataPath) -> Index:
        images = Images(data.path, data.photos)
        return box_index(data, _annotations(data.tree, images), images)


def _voc_files(tree: Folder) -> Iterator[tuple[Path, Element]]:
    """The XML files that are VOC's, each with its content."""
    for file in tree.files_ending(".xml"):
        with reading(file, "XML"):
            try:
                root = ElementTree.parse(file).getroot()
            except DefusedXmlException:
                raise InputError(f"{file} declares XML entities, which are not read. Remove its DOCTYPE.") from None
        if root.tag == "annotation":
            yield file, root
        elif root.tag == "annotations":
            raise InputError(f"{file} is in CVAT's own format. Export the task as Pascal VOC or COCO.")


def _annotations(tree: Folder, images: Images) -> list[RawAnnotation]:
    lists, annotations = SplitLists(tree, "main"), []
    for file, root in _voc_files(tree):
        with reading(file, "Pascal VOC"):
            # Only the outer objects: a person's head and hands are parts within it.
            boxes = [_box(element) for element in root.findall("object")]
            height, width = (_number(root.findtext(f"size/{side}")) for side in ("height", "width"))
        # Files get renamed after labelling, so the name in the file is the less reliable one.
        inner = (root.findtext("filename") or "").strip()
        names = [f"{file.stem}{Path(inner).suffix}", file.stem, inner]
        image = next(filter(None, (images.find(name, file, split_of_path(file, tree.path)) for name in names)), None)
        splits = images.pair(file, image, lists.splits(file, file.stem))
        annotations += [RawAnnotation(file, str(image), split, (height, width), boxes) for split in splits]
    # Many tools write VOC's form with pixels counted from 0, or with fractions. One such corner gives them away.
    corners = [at for each in annotations for box in each.boxes for at in box.corners]
    counts_from_one = all(at >= 1 and at.is_integer() for at in corners)
    return [each._replace(origin=(1, 1)) for each in annotations] if counts_from_one else annotations


def _box(element: Element) -> Box:
    if element.find("robndbox") is not None:
        raise ValueError("it has a rotated box, <robndbox>, and only upright boxes and CVAT's rotation are read")
    corners = [element.findtext(f"bndbox/{name}") for name in ("xmin", "ymin", "xmax", "ymax")]
    difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    fields = {part.tag: part.text for part in (*element, *element.iterfind("bndbox/*"))}
    fields |= {part.findtext("name", ""): part.findtext("value") for part in element.iterfind("attributes/attribute")}
    return rotated(make_box(element.findtext("name"), corners, difficult=difficult), fields)


def _number(text: str | None) -> float:
    try:
        return float(text or 0)
    except ValueError:  # "Unspecified"
        return 0
