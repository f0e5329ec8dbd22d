"""Random crops of whole batches. A box is (top, left, height, width) in pixels."""

import numpy as np
import torch
from torch import Tensor

from ._random import Rng, generator

_TRIES = 10


def crop_boxes(
    shapes: np.ndarray, min_area: float = 0.08, *, aspect: float = 1.0, stretch: float = 4 / 3, rng: Rng = None
) -> np.ndarray:
    """For each (height, width), a box of `min_area` to all of the image.

    Its width over its height is within a factor `stretch` of `aspect`. Where no such box fits, as in a
    panorama, it is the largest box of an allowed shape.
    """
    rng = generator(rng)
    height, width = np.asarray(shapes, dtype=float).T
    area = rng.uniform(min_area, 1, (_TRIES, len(height))) * height * width
    ratio = aspect * stretch ** rng.uniform(-1, 1, area.shape)
    allowed = np.clip(width / height, aspect / stretch, aspect * stretch)
    heights = np.vstack([np.sqrt(area / ratio), np.minimum(height, width / allowed)])
    widths = np.vstack([np.sqrt(area * ratio), np.minimum(width, height * allowed)])
    first_fit = ((heights <= height) & (widths <= width)).argmax(0), np.arange(len(height))
    sides = np.stack([heights[first_fit], widths[first_fit]], axis=1)
    return np.hstack([rng.random(sides.shape) * (shapes - sides), sides])


def shift_boxes(boxes: np.ndarray, shift: float = 0.125, *, rng: Rng = None) -> np.ndarray:
    """Move each box by whole pixels, up to `shift` of its sides: the pad-and-crop of small images."""
    reach = np.maximum(1, np.round(boxes[:, 2:] * shift)).astype(int)
    return np.hstack([boxes[:, :2] + generator(rng).integers(-reach, reach + 1), boxes[:, 2:]])


def resample(
    pixels: Tensor, starts: np.ndarray, shapes: np.ndarray, boxes: np.ndarray, size: tuple[int, int]
) -> Tensor:
    """Cut a box from each of many images of unlike shapes, and scale them all to `size`, bilinearly.

    `pixels` is (P, C): every image's pixels row by row, image i from `starts[i]`. Edges repeat outside an
    image, and a negative width mirrors it. The result is a float batch, channels-last.
    """

    def upload(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(pixels.device, non_blocking=pixels.is_cuda)

    def neighbours(axis: int) -> tuple[list[np.ndarray], Tensor]:
        centres = (np.arange(size[axis]) + 0.5) / size[axis]
        last = shapes[:, axis, None] - 1
        place = np.clip(boxes[:, axis, None] + centres * boxes[:, axis + 2, None] - 0.5, 0, last)
        before = np.floor(place + 1e-6).astype(np.int64)
        weight = (place - before).astype(np.float32)
        weight[weight < 1e-6] = 0  # So that an image comes out the same whether or not the others are on the grid.
        return [before, np.minimum(before + 1, last)] if weight.any() else [before], upload(weight)

    def blend(ends: list[Tensor], weight: Tensor) -> Tensor:
        return ends[0] if len(ends) == 1 else ends[0].lerp_(ends[1], weight)

    (rows, row_weight), (columns, column_weight) = neighbours(0), neighbours(1)
    column_indices = [upload(column)[:, None, :] for column in columns]
    lines = []
    for row in rows:
        row_starts = upload(starts[:, None] + row * shapes[:, 1, None])[:, :, None]
        taken = [pixels.index_select(0, (row_starts + column).flatten()) for column in column_indices]
        corners = [corner.view(len(boxes), *size, -1).float() for corner in taken]
        lines.append(blend(corners, column_weight[:, None, :, None]))
    return blend(lines, row_weight[:, :, None, None]).permute(0, 3, 1, 2)


def random_resized_crop(images: Tensor, size: tuple[int, int], min_area: float = 0.08, *, rng: Rng = None) -> Tensor:
    """A different random crop of each image in a batch, scaled to `size`."""
    count, channels, height, width = images.shape
    shapes = np.tile([height, width], (count, 1))
    boxes = crop_boxes(shapes, min_area, aspect=size[1] / size[0], rng=rng)
    pixels = images.permute(0, 2, 3, 1).reshape(-1, channels)
    return resample(pixels, np.arange(count) * height * width, shapes, boxes, size)
