"""COCO: one JSON file of boxes for each split."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import InputError
from ..annotations.boxes import RawAnnotation, make_box, rotated
from ..annotations.files import Images, reading, split_of_name, split_of_path
from ..annotations.samples import Box
from ..index import Index
from ..scan import Folder
from .base import DataPath, box_index

_NOT_BOXES = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")

_MAX_FILES_AMONG_CLASSES = 20  # More are sidecars, one for each image.
# By Detectron2's bbox_mode.
_ARE_CORNERS = dict.fromkeys(("0", "xyxy", "xyxy_abs"), True) | dict.fromkeys(("1", "xywh", "xywh_abs"), False)

CocoFile = tuple[Path, dict[str, Any]]


class Coco:
    layout, task = "COCO boxes", "detect"

    def matches(self, data: DataPath) -> bool:
        count, described, classes = len(data.tree.files_ending(".json")), 0, set[str]()
        has_classes = count and data.looks_like_classes
        if has_classes and count > _MAX_FILES_AMONG_CLASSES:
            return False
        # Among class folders, a damaged file does not matter.
        with suppress(LookupError, TypeError, *([InputError] if has_classes else [])):
            data.parsed["coco"] = list(_coco_files(data.tree))
            described = len(data.parsed["coco"])
            described = max(described, sum(len(content["images"]) for _, content in data.parsed["coco"]))
            classes = {str(each["name"]) for _, content in data.parsed["coco"] for each in content["categories"]}
        return data.is_about_boxes(described, classes)

    def read(self, data: DataPath) -> Index:
        images = Images(data.path, data.photos)
        return box_index(data, _annotations(data.parsed["coco"], images), images)


def _coco_files(tree: Folder) -> Iterator[CocoFile]:
    """The JSON files that are COCO's, each with its content."""
    for file in tree.files_ending(".json"):
        if not file.name.startswith(_NOT_BOXES):
            with reading(file, "JSON"):
                content = json.loads(file.read_bytes(), object_hook=_without_outlines)
            if isinstance(content, dict) and len(content.keys() & {"images", "annotations", "categories"}) > 1:
                yield file, content


def _without_outlines(entry: dict[str, Any]) -> dict[str, Any]:
    """They are most of a file, and would take gigabytes."""
    entry.pop("segmentation", None)
    return entry


def _annotations(files: list[CocoFile], images: Images) -> list[RawAnnotation]:
    annotations = []
    for file, content in files:
        split = split_of_path(file, images.root) or split_of_name(file)
        with reading(file, "COCO"):
            boxes = _boxes_by_image(content)
            for entry in content["images"]:
                image = images.find(entry["file_name"], file, split)
                if images.pair(f"{entry['file_name']} in {file}", image, [split]):
                    shape = float(entry.get("height") or 0), float(entry.get("width") or 0)
                    place = split or split_of_path(str(image), images.root)
                    annotations.append(RawAnnotation(file, str(image), place, shape, boxes[str(entry["id"])]))
    return annotations


def _boxes_by_image(content: dict[str, Any]) -> dict[str, list[Box]]:
    """Classes go by name, so their ids may start anywhere, have gaps and differ between the splits."""
    names = {key: category["name"] for key, category in _by_id(content, "categories").items()}
    boxes: dict[str, list[Box]] = {key: [] for key in _by_id(content, "images")}
    for place, annotation in enumerate(content.get("annotations") or [], 1):
        which = f"annotation {annotation.get('id', place)}"
        for key, known in (("image_id", boxes), ("category_id", names)):
            if str(annotation[key]) not in known:
                raise ValueError(f"{which} has the {key} {annotation[key]}, which the file does not list")
        try:
            box = _box(names[str(annotation["category_id"])], annotation)
        except ValueError as error:
            raise ValueError(f"in {which}, {error}") from None
        boxes[str(annotation["image_id"])].append(box)
    return boxes


def _box(label: Any, annotation: dict[str, Any]) -> Box:
    attributes = annotation.get("attributes")
    fields = (attributes if isinstance(attributes, dict) else {}) | annotation
    ignore, difficult, crowd = (fields.get(flag) in (1, "1") for flag in ("ignore", "difficult", "iscrowd"))
    difficult |= ignore
    box = make_box(label, fields.get("bbox") or [], difficult=difficult and not crowd, crowd=crowd)
    left, top, width, height = box.corners
    if (mode := str(fields.get("bbox_mode", 1)).lower()) not in _ARE_CORNERS:
        raise ValueError(f"the bbox_mode is {mode}, and only {', '.join(_ARE_CORNERS)} are read")
    return rotated(box if _ARE_CORNERS[mode] else box._replace(corners=(left, top, left + width, top + height)), fields)


def _by_id(content: dict[str, Any], section: str) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for entry in content[section]:
        if entries.setdefault(str(entry["id"]), entry) is not entry:
            raise ValueError(f"two of its {section} have the id {entry['id']}")
    return entries
