"""COCO: one JSON file of boxes for each split."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..scan import Folder
from .files import Images, reading, split_of_name, split_of_path
from .omissions import SkippedFiles
from .samples import Box
from .stated import RawAnnotation, make_box, rotated

_NOT_BOXES = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")

_XYXY, _XYWH = 0, 1

CocoFile = tuple[Path, dict[str, Any]]


def coco_files(tree: Folder) -> Iterator[CocoFile]:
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


def read_coco(files: list[CocoFile], images: Images, skipped: SkippedFiles) -> list[RawAnnotation]:
    stated = []
    for file, content in files:
        split = split_of_path(file, images.root) or split_of_name(file)
        with reading(file, "COCO"):
            boxes = _boxes_by_image(content)
            for entry in content["images"]:
                image = images.find(entry["file_name"], file, split)
                if skipped.unless_whole(f"{entry['file_name']} in {file}", image, [split]):
                    shape = float(entry.get("height") or 0), float(entry.get("width") or 0)
                    place = split or split_of_path(str(image), images.root)
                    stated.append(RawAnnotation(file, str(image), place, shape, boxes[str(entry["id"])]))
    return stated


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
    difficult, crowd = (
        fields.get("ignore") in (1, "1") or fields.get("difficult") in (1, "1"),
        fields.get("iscrowd") in (1, "1"),
    )
    box = make_box(label, fields.get("bbox") or [], difficult=difficult and not crowd, crowd=crowd)
    left, top, width, height = box.corners
    if (mode := fields.get("bbox_mode", _XYWH)) not in (_XYXY, _XYWH):
        raise ValueError(f"the bbox_mode is {mode!r}, and only Detectron2's {_XYXY} and {_XYWH} are read")
    return rotated(box if mode == _XYXY else box._replace(corners=(left, top, left + width, top + height)), fields)


def _by_id(content: dict[str, Any], section: str) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for entry in content[section]:
        if entries.setdefault(str(entry["id"]), entry) is not entry:
            raise ValueError(f"two of its {section} have the id {entry['id']}")
    return entries
