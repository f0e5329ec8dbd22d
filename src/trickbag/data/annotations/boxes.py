"""From the boxes that a file states to boxes inside the upright image."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...console import note
from ...errors import InputError, some_of
from ..decode import header
from ..index import Split, nfc
from .samples import Box, Boxed
from .turns import Photo, turns_of_labels

_MOST_OVERHANGING = 0.2  # The share of the boxes that may lie over the edge by more than a quarter.


class Stated(NamedTuple):
    """One image, as its annotation file describes it."""

    source: Path
    image: str
    split: Split | None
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
    samples, emptied, misstated, overhanging = [], [], [], []
    photos = [_photo(each) for each in stated]
    for each, photo, turn in zip(stated, photos, turns_of_labels(photos), strict=True):
        (source, image, split, claimed, boxes), shape = each, photo.shape
        if photo.orientation:  # Else the cache will name it, and leave it out.
            if all(claimed) and claimed != (shape[::-1] if turn >= 5 else shape):
                misstated.append(image)
            clipped = [box._replace(corners=_clipped(_turned(box.corners, turn, shape), shape)) for box in boxes]
            overhanging += [source for cut, box in zip(clipped, boxes, strict=True) if _area(cut) < 0.75 * _area(box)]
            boxes = [box for box in clipped if box.corners[2] > box.corners[0] and box.corners[3] > box.corners[1]]
            emptied += [source] * (len(clipped) - len(boxes))
        present = tuple(sorted({box.label for box in boxes}))
        samples.append(Boxed(image, "", split, source=str(source), shape=shape, present=present, boxes=tuple(boxes)))
    if emptied:
        count = f"{len(emptied):,} box{'es' * (len(emptied) > 1)}"
        note(f"Dropped {count} without area inside the image, in {some_of(list(dict.fromkeys(emptied)), 3)}.")
    if misstated:
        note(
            f"The annotations state another size than {len(misstated):,} of the images have: {some_of(misstated, 3)}. "
            "Boxes are read as pixels of the image; if it was resized after labelling, they are wrong."
        )
    if len(overhanging) > max(1, _MOST_OVERHANGING * sum(len(each.boxes) for each in stated)):
        files = list(dict.fromkeys(overhanging))
        note(
            f"{len(overhanging):,} boxes reach far beyond their images, in {some_of(files, 3)}. "
            "Check that they are in the images' pixels, and in COCO files given as left, top, width and height."
        )
    return samples


def _refuse_shares(stated: Sequence[Stated]) -> None:
    """Converters from YOLO's format sometimes forget to multiply by the size."""
    sources = dict.fromkeys(each.source for each in stated if each.boxes)
    if sources and all(max(box.corners) < 2 for each in stated for box in each.boxes):
        raise InputError(f"The boxes in {some_of(list(sources), 3)} are shares of the image. Give them in pixels.")


def _photo(stated: Stated) -> Photo:
    shape, orientation = header(stated.image) or ((1, 1), 0)
    return Photo(stated.image, shape, orientation, stated.shape == shape, stated.shape == shape[::-1])


def _area(box: Box) -> float:
    left, top, right, bottom = box.corners
    return abs((right - left) * (bottom - top))


def _clipped(corners: Sequence[float], shape: tuple[int, int]) -> tuple[float, ...]:
    """Some tools store a box that was dragged upwards with its corners swapped."""
    (left, right), (top, bottom) = sorted(corners[::2]), sorted(corners[1::2])
    return max(left, 0), max(top, 0), min(right, shape[1]), min(bottom, shape[0])


def _turned(corners: Sequence[float], orientation: int, upright: tuple[int, int]) -> tuple[float, ...]:
    """A box that was drawn on the stored pixels of a photo with this EXIF orientation."""
    xs, ys = (corners[1::2], corners[::2]) if orientation >= 5 else (corners[::2], corners[1::2])
    xs = [upright[1] - x for x in xs] if orientation in (2, 3, 6, 7) else xs
    ys = [upright[0] - y for y in ys] if orientation in (3, 4, 7, 8) else ys
    return xs[0], ys[0], xs[1], ys[1]
