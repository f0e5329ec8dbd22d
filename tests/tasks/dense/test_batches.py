"""Augmentation moves boxes and masks with the image."""

import numpy as np
import pytest
import torch
from pictures import COLORS
from rectangles import NAMES

from trickbag import Recipe
from trickbag.data.dataset import prepare
from trickbag.data.preprocess import Preprocess
from trickbag.data.readers import read_index
from trickbag.tasks.detection.task import BoxBatches
from trickbag.tasks.segmentation.task import MaskBatches

CPU, SIZE = torch.device("cpu"), (64, 72)
MOVES = [{"resize": "squash", "crop_area": 0.3}, {"resize": "pad", "crop_area": 0.5, "shift": 0.3}, {"resize": "pad"}]


def batches_of(root, **options):
    recipe, index = Recipe(size=(96, 96), batch_size=8, flip=True, **options), read_index(root)
    data = prepare(index, Preprocess(recipe.size, recipe.resize), 1.2, None)
    if index.task == "detect":
        return BoxBatches(data, recipe, CPU)
    return MaskBatches(data, recipe, CPU, index.legend, stride=1)


def painted(image, name):
    return (image * 255 - torch.tensor(COLORS[name]).view(3, 1, 1)).abs().amax(0) < 12


@pytest.mark.parametrize("moves", MOVES)
def test_boxes_frame_their_objects(boxes, moves):
    checked = 0
    for image, rows in zip(*batches_of(boxes, **moves).augmented(1, SIZE), strict=True):
        for *corners, number in rows[rows[:, 4] > 0].tolist():
            down, across = np.nonzero(painted(image, NAMES[int(number) - 1]).numpy())
            assert corners == pytest.approx([across.min(), down.min(), across.max() + 1, down.max() + 1], abs=2)
            checked += 1
    assert checked >= 8


@pytest.mark.parametrize("moves", MOVES)
def test_masks_cover_their_objects_and_padding_is_ignored(masks, moves):
    images, labels = batches_of(masks, **moves).augmented(1, SIZE)
    assert set(labels.unique().tolist()) == {0, 1, 2} | ({255} if moves["resize"] == "pad" else set())
    for number, name in enumerate(NAMES, 1):
        seen = torch.stack([painted(image, name) for image in images])
        assert (labels[seen] == number).float().mean() > 0.995
        assert seen[labels == number].float().mean() > 0.85  # The rest is on the blurred edge.


@pytest.mark.parametrize("data", ["boxes", "masks"])
def test_a_ranks_rows_are_those_of_the_whole_batch(data, request):
    batches = batches_of(request.getfixturevalue(data), **MOVES[1], color_jitter=0.3, random_erasing=0.5)
    for whole, part in zip(batches.augmented(2, SIZE), batches.augmented(2, SIZE, slice(3, 6)), strict=True):
        torch.testing.assert_close(whole[3:6], part)
