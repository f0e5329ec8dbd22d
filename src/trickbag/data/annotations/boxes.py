"""From the boxes that a file states to boxes inside the upright image."""

import math
from collections.abc import Sequence
from operator import mul
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...console import note
from ...errors import InputError, some_of
from ..index import SplitName, nfc
from .samples import Box, Boxed
from .turns import Photo, read_headers, turns_of_labels

_MOST_OVERHANGING = 0.2  # The share of the boxes that may lie over the edge by more than a quarter.
_BOXES_AS_EVIDENCE = 10
_LEAST_REACH, _MOST_REACH = 0.75, 1.05  # Where the farthest box ends, as a share of the frame that it was drawn in.


class Stated(NamedTuple):
    """One image, as its annotation file describes it."""

    source: Path
    image: str
    split: SplitName | None
    shape: tuple[float, float]  # Zeros if the file does not say.
    boxes: list[Box]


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


def fit_to_images(stated: Sequence[Stated]) -> list[Boxed]:
    """The size comes from the image. Boxes are clipped to it, and those left without area are dropped."""
    _refuse_shares(stated)
    headers = read_headers([each.image for each in stated])
    photos = [_photo(each, *(found or ((1, 1), 0))) for each, found in zip(stated, headers, strict=True)]
    turns = turns_of_labels(photos)
    stored = [photo.shape[::-1] if turn >= 5 else photo.shape for photo, turn in zip(photos, turns, strict=True)]
    misstated = {
        each.image: (each, shape)
        for each, photo, shape in zip(stated, photos, stored, strict=True)
        if photo.orientation and all(each.shape) and each.shape != shape
    }
    _refuse_corners(stated, stored)
    were_resized = _were_resized(list(misstated.values()))
    samples, emptied, overhanging = [], [], []
    for each, photo, turn in zip(stated, photos, turns, strict=True):
        (source, image, split, _, boxes), shape = each, photo.shape
        if were_resized and image in misstated:
            boxes = _scaled(each, misstated[image][1])
        if photo.orientation:  # Else the cache will name it, and leave it out.
            clipped = [_fitted(box, turn, shape) for box in boxes]
            cuts = zip(clipped, boxes, strict=True)
            overhanging += [source for cut, box in cuts if cut is not box and _area(cut) < 0.75 * _area(box)]
            boxes = [box for box in clipped if _area(box)]
            emptied += [source] * (len(clipped) - len(boxes))
        present = tuple(sorted({box.label for box in boxes}))
        samples.append(Boxed(image, "", split, source=str(source), shape=shape, present=present, boxes=tuple(boxes)))
    _weigh_overhang(overhanging, sum(len(each.boxes) for each in stated))
    if emptied:
        count = f"{len(emptied):,} box{'es' * (len(emptied) > 1)}"
        note(f"Dropped {count} without area inside the image, in {some_of(list(dict.fromkeys(emptied)), 3)}.")
    if misstated:
        reading = (
            "fit the stated size, and are scaled to the images" if were_resized else "are read in the images' pixels"
        )
        note(
            f"The annotations state another size than {len(misstated):,} of the images have: "
            f"{some_of(list(misstated), 3)}. Their boxes {reading}."
        )
    return samples


def _were_resized(misstated: list[tuple[Stated, tuple[int, ...]]]) -> bool:
    """Whether these images changed size after labelling: their boxes fill the stated frame, and not the real one."""
    ends = [(box.corners[:1:-1], each.shape, shape) for each, shape in misstated for box in each.boxes]
    may_be_turned = any(each.shape == shape[::-1] for each, shape in misstated)
    if may_be_turned or len(ends) < _BOXES_AS_EVIDENCE:
        return False
    corners, claimed, real = map(np.array, zip(*ends, strict=True))
    reaches = ((corners / frame).max() for frame in (claimed, real))
    fills_claimed, fills_real = (_LEAST_REACH <= reach <= _MOST_REACH for reach in reaches)
    return bool(fills_claimed and not fills_real)


def _scaled(stated: Stated, shape: tuple[int, ...]) -> list[Box]:
    factors = (shape[1] / stated.shape[1], shape[0] / stated.shape[0]) * 2
    return [box._replace(corners=tuple(map(mul, box.corners, factors))) for box in stated.boxes]


def _weigh_overhang(overhanging: list[Path], box_count: int) -> None:
    """A few boxes over the edge are sloppy. Many are in another form or scale, and then the others are wrong too."""
    if len(overhanging) > max(1, _MOST_OVERHANGING * box_count):
        files = list(dict.fromkeys(overhanging))
        message = (
            f"{len(overhanging):,} boxes reach far beyond their images, in {some_of(files, 3)}. "
            "Give them in the images' pixels, and in COCO files as left, top, width and height."
        )
        if len(overhanging) >= _BOXES_AS_EVIDENCE:
            raise InputError(f"{message} If they are right, clip them to the images.")
        note(message)


def _refuse_shares(stated: Sequence[Stated]) -> None:
    """Converters from YOLO's format sometimes forget to multiply by the size."""
    sources = dict.fromkeys(each.source for each in stated if each.boxes)
    if sources and all(max(box.corners) < 2 for each in stated for box in each.boxes):
        raise InputError(f"The boxes in {some_of(list(sources), 3)} are shares of the image. Give them in pixels.")


def _refuse_corners(stated: Sequence[Stated], shapes: Sequence[tuple[int, ...]]) -> None:
    """Converters to COCO sometimes write right and bottom for width and height. Read so, every box would fit."""
    beyond = []
    for each, (height, width) in zip(stated, shapes, strict=True):
        for left, top, right, bottom in (box.corners for box in each.boxes if each.source.suffix.lower() == ".json"):
            if not (left <= right - left <= width + 1 and top <= bottom - top <= height + 1):
                return
            if max(right / width, bottom / height) > _MOST_REACH:
                beyond.append(each.source)
    if len(beyond) >= _BOXES_AS_EVIDENCE:
        raise InputError(
            f"The boxes in {beyond[0]} seem to be left, top, right and bottom. "
            "Give them as left, top, width and height."
        )


def _photo(stated: Stated, shape: tuple[int, int], orientation: int) -> Photo:
    return Photo(stated.image, shape, orientation, stated.shape == shape, stated.shape == shape[::-1])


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
