"""From the boxes that a file states to boxes inside the upright image, with checks for the signs of other units."""

import math
import re
from collections.abc import Mapping, Sequence
from operator import mul
from pathlib import Path
from typing import Any, NamedTuple

from ...console import counted, note
from ...errors import InputError, some_of
from ..index import SplitName, nfc
from .files import Photo, read_headers, turns_of_labels
from .samples import Box, Boxed

BOXES_AS_EVIDENCE = 10
_ANGLES = ("rotation", "angle", "theta", "rotate", "rotation_angle")
_MIN_REACH, _MAX_REACH = 0.75, 1.05  # Where the farthest box ends, as a share of the frame that it was drawn in.

_Shape = tuple[float, ...]
_MAX_OVERHANGING = 0.2  # The share of the boxes that may lie over the edge by more than a quarter.


class RawAnnotation(NamedTuple):
    """One image, as its annotation file describes it."""

    annotation: Path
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
    # A word, such as "front", describes the view and not the box.
    turns = {
        name: float(value)
        for name, value in fields.items()
        if name.lower() in _ANGLES and re.fullmatch(r"[-+\d. e]*\d\s*", str(value))
    }
    for name, angle in turns.items():
        if angle and name != "rotation":
            raise ValueError(
                f"a box of {box.label} has the {name} {angle:g}, and only CVAT's rotation in degrees is read"
            )
    if not (degrees := turns.get("rotation")):
        return box
    left, top, right, bottom = box.corners
    cos, sin = (abs(round(part(math.radians(degrees)), 12)) for part in (math.cos, math.sin))
    width, height = abs(right - left), abs(bottom - top)
    x, y = (left + right) / 2, (top + bottom) / 2
    across, down = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return box._replace(corners=(x - across, y - down, x + across, y + down))


def in_pixels(annotations: Sequence[RawAnnotation], shapes: Sequence[_Shape | None]) -> Sequence[RawAnnotation]:
    """`shapes` are those of the images as they were labelled; None for an unreadable one."""
    _refuse_shares(annotations)
    known = {row: (annotations[row], shape) for row, shape in enumerate(shapes) if shape}
    _refuse_corners([(each, shape) for each, shape in known.values() if each.annotation.suffix.lower() == ".json"])
    misstated = {row: (each, shape) for row, (each, shape) in known.items() if all(each.shape) and each.shape != shape}
    if not misstated:
        return annotations
    images = [each.image for each, _ in misstated.values()]
    said = f"The annotations state another size than {len(images):,} of the images have: {some_of(images, 3)}."
    if not _were_resized(list(misstated.values())):
        note(f"{said} Their boxes are read as pixels of the images.")
        return annotations
    note(f"{said} Their boxes fit the stated size, and are scaled to the images.")
    return [_scaled(*misstated[row]) if row in misstated else each for row, each in enumerate(annotations)]


def _refuse_shares(annotations: Sequence[RawAnnotation]) -> None:
    """Converters from YOLO's format sometimes forget to multiply by the size."""
    sources = dict.fromkeys(each.annotation for each in annotations if each.boxes)
    if sources and all(max(box.corners) < 2 for each in annotations for box in each.boxes):
        raise InputError(f"The boxes in {some_of(list(sources), 3)} are shares of the image. Give them in pixels.")


def _refuse_corners(images: list[tuple[RawAnnotation, _Shape]]) -> None:
    """Converters to COCO sometimes write right and bottom for width and height. Read so, every box would fit."""
    beyond = []
    for each, (height, width) in images:
        for left, top, right, bottom in (box.corners for box in each.boxes):
            if not (left <= right - left <= width + 1 and top <= bottom - top <= height + 1):
                return
            if max(right / width, bottom / height) > _MAX_REACH:
                beyond.append(each.annotation)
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


def fit_to_images(annotations: Sequence[RawAnnotation]) -> list[Boxed]:
    """The size comes from the image. Boxes are clipped to it, and those left without area are dropped."""
    headers = read_headers([each.image for each in annotations])
    photos = [_photo(each, *(found or ((1, 1), 0))) for each, found in zip(annotations, headers, strict=True)]
    turns = turns_of_labels(photos)
    shapes = [
        (photo.shape[::-1] if turn >= 5 else photo.shape) if photo.orientation else None
        for photo, turn in zip(photos, turns, strict=True)
    ]
    samples, emptied, overhanging = [], [], []
    for each, photo, turn in zip(in_pixels(annotations, shapes), photos, turns, strict=True):
        (file, image, split, _, boxes, origin), shape = each, photo.shape
        content = ascii(tuple(boxes))
        if photo.orientation:  # Else the cache will name it, and leave it out.
            clipped = [_fitted(box, turn, shape) for box in boxes]
            cuts = zip(clipped, boxes, strict=True)
            overhanging += [file for cut, box in cuts if cut is not box and _area(cut) < 0.75 * _area(box)]
            content = ascii(tuple(box for box in clipped if _area(box)))
            kept = [(box, cut) for box, cut in zip(boxes, clipped, strict=True) if _area(cut)]
            boxes = [_fitted(_from_zero(box, origin), turn, shape) if any(origin) else cut for box, cut in kept]
            emptied += [file] * (len(clipped) - len(boxes))
        present = tuple(sorted({box.label for box in boxes}))
        samples.append(
            Boxed(
                image,
                "",
                split,
                annotation=str(file),
                shape=shape,
                present=present,
                boxes=tuple(boxes),
                content=content.encode(),
            )
        )
    _weigh_overhang(overhanging, sum(len(each.boxes) for each in annotations))
    if emptied:
        count = counted(len(emptied), "box", "boxes")
        note(f"Dropped {count} without area inside the image, in {some_of(list(dict.fromkeys(emptied)), 3)}.")
    return samples


def _weigh_overhang(overhanging: list[Path], box_count: int) -> None:
    """A few boxes over the edge are sloppy. Many are in another form or scale, and then the others are wrong too."""
    if len(overhanging) > max(1, _MAX_OVERHANGING * box_count):
        files = list(dict.fromkeys(overhanging))
        message = (
            f"{len(overhanging):,} boxes reach far beyond their images, in {some_of(files, 3)}. "
            "Give them in the images' pixels, and in COCO files as left, top, width and height."
        )
        if len(overhanging) >= BOXES_AS_EVIDENCE:
            raise InputError(f"{message} If they are right, clip them to the images.")
        note(message)


def _from_zero(box: Box, origin: Sequence[float]) -> Box:
    """The edges of a box from pixel `left` to pixel `right`, both included and counted from `origin`."""
    (left, right), (top, bottom) = sorted(box.corners[::2]), sorted(box.corners[1::2])
    return box._replace(corners=(left - origin[0], top - origin[1], right, bottom))


def _area(box: Box) -> float:
    left, top, right, bottom = box.corners
    return abs((right - left) * (bottom - top))


def _fitted(box: Box, orientation: int, shape: tuple[int, int]) -> Box:
    """Upright and inside the image. Some tools store a box that was dragged upwards with its corners swapped."""
    corners = _turned(box.corners, orientation, shape) if orientation > 1 else box.corners
    (left, right), (top, bottom) = sorted(corners[::2]), sorted(corners[1::2])
    left, top = max(left, 0), max(top, 0)
    corners = left, top, max(min(right, shape[1]), left), max(min(bottom, shape[0]), top)
    return box if corners == box.corners else box._replace(corners=corners)


def _turned(corners: Sequence[float], orientation: int, upright: tuple[int, int]) -> tuple[float, ...]:
    """A box that was drawn on the stored pixels of a photo with this EXIF orientation."""
    xs, ys = (corners[1::2], corners[::2]) if orientation >= 5 else (corners[::2], corners[1::2])
    xs = [upright[1] - x for x in xs] if orientation in (2, 3, 6, 7) else xs
    ys = [upright[0] - y for y in ys] if orientation in (3, 4, 7, 8) else ys
    return xs[0], ys[0], xs[1], ys[1]


def _scaled(raw: RawAnnotation, shape: _Shape) -> RawAnnotation:
    factors = (shape[1] / raw.shape[1], shape[0] / raw.shape[0]) * 2
    boxes = [box._replace(corners=tuple(map(mul, box.corners, factors))) for box in raw.boxes]
    return raw._replace(boxes=boxes, origin=tuple(map(mul, raw.origin, factors)))


def _photo(raw: RawAnnotation, shape: tuple[int, int], orientation: int) -> Photo:
    return Photo(raw.image, shape, orientation, raw.shape == shape, raw.shape == shape[::-1])
