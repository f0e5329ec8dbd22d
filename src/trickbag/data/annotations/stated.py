"""Boxes as a file states them, and the signs that they are not in their image's pixels."""

import math
from collections.abc import Mapping, Sequence
from operator import mul
from pathlib import Path
from typing import Any, NamedTuple

from ...console import note
from ...errors import InputError, some_of
from ..index import SplitName, nfc
from .samples import Box

BOXES_AS_EVIDENCE = 10
_ANGLES = ("rotation", "angle", "theta", "rotate", "rotation_angle")
_MIN_REACH, _MAX_REACH = 0.75, 1.05  # Where the farthest box ends, as a share of the frame that it was drawn in.

_Shape = tuple[float, ...]


class RawAnnotation(NamedTuple):
    """One image, as its annotation file describes it."""

    source: Path
    image: str
    split: SplitName | None
    shape: tuple[float, float]  # Zeros if the file does not say.
    boxes: list[Box]
    origin: tuple[float, ...] = (0, 0)  # The left and top of a box in the image's corner. Pascal VOC counts from 1.


def make_box(label: Any, corners: Sequence[Any], *, difficult: bool = False, crowd: bool = False) -> Box:
    name = "" if label is None else nfc(str(label)).strip()
    if not name:
        raise ValueError("an object has no class name")
    try:
        numbers = tuple(map(float, corners))
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) != 4 or not all(map(math.isfinite, numbers)):
        raise ValueError(f"a box of {name} needs four numbers, and has {list(corners)}")
    return Box(name, numbers, difficult, crowd)


def rotated(box: Box, fields: Mapping[str, Any]) -> Box:
    """The upright box around one that CVAT has turned about its centre. Other turns are refused, never dropped."""
    turns = {name: float(fields[name] or 0) for name in fields if name.lower() in _ANGLES}
    for name, angle in turns.items():
        if not math.isfinite(angle) or (angle and name != "rotation"):
            raise ValueError(
                f"a box of {box.label} has the {name} {angle:g}, and only CVAT's rotation in degrees is read"
            )
    if not (degrees := turns.get("rotation")):
        return box
    left, top, right, bottom = box.corners
    cos, sin = (abs(round(part(math.radians(degrees)), 12)) for part in (math.cos, math.sin))
    width, height = abs(right - left), abs(bottom - top)
    x, y, across, down = (
        (left + right) / 2,
        (top + bottom) / 2,
        (width * cos + height * sin) / 2,
        (width * sin + height * cos) / 2,
    )
    return box._replace(corners=(x - across, y - down, x + across, y + down))


def in_pixels(stated: Sequence[RawAnnotation], shapes: Sequence[_Shape | None]) -> Sequence[RawAnnotation]:
    """`shapes` are those of the images as they were labelled; None for an unreadable one."""
    _refuse_shares(stated)
    known = {row: (stated[row], shape) for row, shape in enumerate(shapes) if shape}
    _refuse_corners([(each, shape) for each, shape in known.values() if each.source.suffix.lower() == ".json"])
    misstated = {row: (each, shape) for row, (each, shape) in known.items() if all(each.shape) and each.shape != shape}
    if not misstated:
        return stated
    images = [each.image for each, _ in misstated.values()]
    said = f"The annotations state another size than {len(images):,} of the images have: {some_of(images, 3)}."
    if not _were_resized(list(misstated.values())):
        note(f"{said} Their boxes are read as pixels of the images.")
        return stated
    note(f"{said} Their boxes fit the stated size, and are scaled to the images.")
    return [_scaled(*misstated[row]) if row in misstated else each for row, each in enumerate(stated)]


def _refuse_shares(stated: Sequence[RawAnnotation]) -> None:
    """Converters from YOLO's format sometimes forget to multiply by the size."""
    sources = dict.fromkeys(each.source for each in stated if each.boxes)
    if sources and all(max(box.corners) < 2 for each in stated for box in each.boxes):
        raise InputError(f"The boxes in {some_of(list(sources), 3)} are shares of the image. Give them in pixels.")


def _refuse_corners(images: list[tuple[RawAnnotation, _Shape]]) -> None:
    """Converters to COCO sometimes write right and bottom for width and height. Read so, every box would fit."""
    beyond = []
    for each, (height, width) in images:
        for left, top, right, bottom in (box.corners for box in each.boxes):
            if not (left <= right - left <= width + 1 and top <= bottom - top <= height + 1):
                return
            if max(right / width, bottom / height) > _MAX_REACH:
                beyond.append(each.source)
    if len(beyond) >= BOXES_AS_EVIDENCE:
        raise InputError(
            f"The boxes in {beyond[0]} seem to be left, top, right and bottom. "
            "Give them as left, top, width and height."
        )


def _were_resized(images: list[tuple[RawAnnotation, _Shape]]) -> bool:
    """Whether they changed size after labelling: their boxes fill the stated frame, and not the real one."""
    may_be_turned = any(each.shape == shape[::-1] for each, shape in images)
    if may_be_turned or sum(len(each.boxes) for each, _ in images) < BOXES_AS_EVIDENCE:
        return False
    return _fill([(each, each.shape) for each, _ in images]) and not _fill(images)


def _fill(images: list[tuple[RawAnnotation, _Shape]]) -> bool:
    ends = ((box.corners[2] / width, box.corners[3] / height) for each, (height, width) in images for box in each.boxes)
    return _MIN_REACH <= max(map(max, ends)) <= _MAX_REACH


def _scaled(stated: RawAnnotation, shape: _Shape) -> RawAnnotation:
    factors = (shape[1] / stated.shape[1], shape[0] / stated.shape[0]) * 2
    boxes = [box._replace(corners=tuple(map(mul, box.corners, factors))) for box in stated.boxes]
    return stated._replace(boxes=boxes, origin=tuple(map(mul, stated.origin, factors)))
