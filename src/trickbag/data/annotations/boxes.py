"""From the boxes that a file states to boxes inside the upright image."""

from collections.abc import Sequence
from pathlib import Path

from ...console import note
from ...errors import InputError, some_of
from .samples import Box, Boxed
from .stated import BOXES_AS_EVIDENCE, RawAnnotation, in_pixels
from .turns import Photo, read_headers, turns_of_labels

_MAX_OVERHANGING = 0.2  # The share of the boxes that may lie over the edge by more than a quarter.


def fit_to_images(stated: Sequence[RawAnnotation]) -> list[Boxed]:
    """The size comes from the image. Boxes are clipped to it, and those left without area are dropped."""
    headers = read_headers([each.image for each in stated])
    photos = [_photo(each, *(found or ((1, 1), 0))) for each, found in zip(stated, headers, strict=True)]
    turns = turns_of_labels(photos)
    shapes = [
        (photo.shape[::-1] if turn >= 5 else photo.shape) if photo.orientation else None
        for photo, turn in zip(photos, turns, strict=True)
    ]
    samples, emptied, overhanging = [], [], []
    for each, photo, turn in zip(in_pixels(stated, shapes), photos, turns, strict=True):
        (source, image, split, _, boxes, origin), shape = each, photo.shape
        content = ascii(tuple(boxes))
        if photo.orientation:  # Else the cache will name it, and leave it out.
            clipped = [_fitted(box, turn, shape) for box in boxes]
            cuts = zip(clipped, boxes, strict=True)
            overhanging += [source for cut, box in cuts if cut is not box and _area(cut) < 0.75 * _area(box)]
            content = ascii(tuple(box for box in clipped if _area(box)))
            kept = [(box, cut) for box, cut in zip(boxes, clipped, strict=True) if _area(cut)]
            boxes = [_fitted(_from_zero(box, origin), turn, shape) if any(origin) else cut for box, cut in kept]
            emptied += [source] * (len(clipped) - len(boxes))
        present = tuple(sorted({box.label for box in boxes}))
        samples.append(
            Boxed(
                image,
                "",
                split,
                source=str(source),
                shape=shape,
                present=present,
                boxes=tuple(boxes),
                content=content.encode(),
            )
        )
    _weigh_overhang(overhanging, sum(len(each.boxes) for each in stated))
    if emptied:
        count = f"{len(emptied):,} box{'es' * (len(emptied) > 1)}"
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


def _photo(stated: RawAnnotation, shape: tuple[int, int], orientation: int) -> Photo:
    return Photo(stated.image, shape, orientation, stated.shape == shape, stated.shape == shape[::-1])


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
