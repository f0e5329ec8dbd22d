"""The tricks that change images, against torchvision and hand-made cases."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as TF

from trickbag import tricks


@pytest.fixture
def rng():
    torch.manual_seed(0)
    return np.random.default_rng(0)


def test_mixup_blends_images_and_targets_by_one_share():
    images, targets = tricks.mixup(torch.tensor([0.0, 1, 2]).view(3, 1, 1, 1), torch.eye(3), share=0.75)
    assert images.flatten().tolist() == [0.5, 0.75, 1.75]
    assert targets.tolist() == [[0.75, 0, 0.25], [0.25, 0.75, 0], [0, 0.25, 0.75]]


def test_mixups_share_has_the_variance_of_its_beta(rng):
    shares = [tricks.mixup(torch.eye(2), torch.eye(2), 0.2, rng=rng)[1][0, 0] for _ in range(2000)]
    assert np.var(shares) == pytest.approx(1 / (4 * 1.4), abs=0.01)


def test_mixup_refuses_class_indices():
    with pytest.raises(TypeError, match="smooth_labels"):
        tricks.mixup(torch.zeros(2, 3, 4, 4), torch.tensor([0, 1]))


def test_cutmix_targets_equal_the_pasted_area(rng):
    images = torch.tensor([0.0, 1]).view(2, 1, 1, 1).repeat(1, 3, 9, 14)
    pasted = []
    for _ in range(20):
        mixed, targets = tricks.cutmix(images, torch.eye(2), rng=rng)
        torch.testing.assert_close(mixed.mean((1, 2, 3)), targets[:, 1])
        pasted.append(targets[0, 1])
    assert max(pasted) > 0.3


def test_crop_boxes_keep_to_the_papers_area_and_aspect(rng):
    top, left, height, width = tricks.crop_boxes(np.tile([300, 400], (2000, 1)), 0.08, rng=rng).T
    area = height * width / 120_000
    assert 0.08 <= area.min() < 0.09
    assert 0.9 < area.max() <= 1
    assert [(width / height).min(), (width / height).max()] == pytest.approx([3 / 4, 4 / 3], abs=0.01)
    assert min(top.min(), left.min(), (300 - top - height).min(), (400 - left - width).min()) >= 0


def test_a_panorama_gets_the_largest_box_of_an_allowed_shape(rng):
    assert tricks.crop_boxes(np.array([[30, 900]]), 0.5, rng=rng)[0, 2:] == pytest.approx([30, 40])


def test_resample_equals_interpolate_on_images_of_unlike_shapes(rng):
    images = [torch.randint(256, (height, width, 3), dtype=torch.uint8) for height, width in ((12, 20), (31, 9))]
    pixels, shapes = torch.cat([image.view(-1, 3) for image in images]), np.array([[12, 20], [31, 9]])
    boxes = np.array([[0.0, 0, 12, 20], [0, 9, 31, -9]])
    found = tricks.resample(pixels, np.array([0, 240]), shapes, boxes, (16, 10))
    expected = [F.interpolate(image.permute(2, 0, 1)[None].float(), (16, 10), mode="bilinear")[0] for image in images]
    torch.testing.assert_close(found, torch.stack([expected[0], expected[1].flip(-1)]), atol=1e-2, rtol=0)


def test_a_shifted_box_copies_whole_pixels_and_repeats_the_edge():
    row = torch.arange(4, dtype=torch.uint8)[:, None]
    found = tricks.resample(row, np.array([0]), np.array([[1, 4]]), np.array([[0.0, 1, 1, 4]]), (1, 4))
    assert found.flatten().tolist() == [1, 2, 3, 3]


def test_shifts_reach_four_of_32_pixels(rng):
    boxes = tricks.shift_boxes(np.tile([0.0, 0, 32, 32], (500, 1)), 0.125, rng=rng)
    assert set(boxes[:, :2].flat) == set(range(-4, 5))


def test_random_resized_crop_cuts_each_image_in_its_own_way(rng):
    ramp = torch.linspace(0, 1, 40).expand(8, 3, 40, 40)
    crops = tricks.random_resized_crop(ramp, (10, 10), rng=rng)
    assert (crops.diff(dim=-1) > 0).all()
    assert len(crops[:, 0, 0, 0].unique()) == 8


def test_flips():
    images = torch.tensor([1.0, 2]).repeat(2, 1, 1, 1)
    assert tricks.flip(images, np.array([True, False])).flatten().tolist() == [2, 1, 1, 2]
    assert tricks.alternating_flips(np.array([True, False]), 3).tolist() == [False, True]


def test_color_jitter_equals_torchvisions_three_adjustments(rng):
    images = torch.rand(4, 3, 6, 5) * 0.1 + 0.2  # Far from clipping.
    factors = np.random.default_rng(0).uniform(0.6, 1.4, (3, 4)).T
    expected = [
        TF.adjust_saturation(TF.adjust_contrast(TF.adjust_brightness(image, brightness), contrast), saturation)
        for image, (brightness, contrast, saturation) in zip(images, factors, strict=True)
    ]
    torch.testing.assert_close(tricks.color_jitter(images, 0.4, rng=rng), torch.stack(expected), atol=1e-4, rtol=0)


def test_pca_noise_is_one_colour_an_image_mostly_along_brightness(rng):
    noise = tricks.pca_noise(torch.zeros(5000, 3, 1, 2), 0.1, rng=rng) * 255
    assert torch.equal(noise[..., 0], noise[..., 1])
    assert torch.linalg.svdvals(noise[:, :, 0, 0]) / 5000**0.5 == pytest.approx([5.546, 0.4794, 0.1148], rel=0.04)


def test_random_erasing(rng):
    erased = (tricks.random_erasing(torch.full((1000, 3, 32, 32), 2.0), 0.25, rng=rng) < 2).float().mean((1, 2, 3))
    assert (erased > 0).float().mean() == pytest.approx(0.25, abs=0.04)
    assert 0.015 < erased[erased > 0].min() < erased.max() < 0.36


def test_trivial_augment_repeats_varies_by_image_and_spares_the_global_generator(rng):
    images = torch.rand(1, 3, 16, 16).repeat(30, 1, 1, 1)
    state = torch.get_rng_state()
    first, second = (tricks.trivial_augment(images, rng=np.random.default_rng(1)) for _ in range(2))
    assert torch.equal(first, second)
    assert len(first.unique(dim=0)) > 15
    assert torch.equal(torch.get_rng_state(), state)
