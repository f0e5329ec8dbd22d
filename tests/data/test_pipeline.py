"""Resizing, the cache, the order and the batches."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from pictures import make_classes, save
from PIL import Image

from trickbag import Recipe, tricks
from trickbag.data import preprocess as preprocess_module
from trickbag.data.batches import BatchSampler, zoom_for
from trickbag.data.cache.build import cached
from trickbag.data.dataset import prepare
from trickbag.data.preprocess import PAD_COLOR, Preprocess
from trickbag.data.readers import read_index
from trickbag.tasks.classification.batches import LabelBatches

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)
STRIPES = Image.fromarray(np.repeat(np.array([[RED, GREEN, BLUE]], np.uint8), 100, 1).repeat(100, 0))


def colors_at(view, *places):
    return [tuple(view[place]) for place in places]


def test_the_three_resize_rules():
    crop, squash, pad = (Preprocess((30, 30), rule).view(STRIPES) for rule in ("crop", "squash", "pad"))
    assert colors_at(crop, (1, 1), (28, 28)) == [GREEN, GREEN]
    assert colors_at(squash, (0, 0), (15, 15), (29, 29)) == [RED, GREEN, BLUE]
    assert colors_at(pad, (9, 0), (10, 0), (19, 29), (20, 29)) == [PAD_COLOR, RED, BLUE, PAD_COLOR]


def test_a_size_is_height_then_width():
    view = Preprocess((10, 30), "crop").view(STRIPES)
    assert view.shape == (10, 30, 3)
    assert colors_at(view, (0, 0), (9, 29)) == [RED, BLUE]


@pytest.mark.parametrize(("size", "shape"), [(40, (60, 180)), (80, (100, 300))])
def test_crops_are_cut_from_the_whole_image_with_room_to_zoom_but_never_enlarged(size, shape):
    assert Preprocess((size, size)).training_source(STRIPES, 1.5).shape[:2] == shape


@pytest.mark.parametrize("rule", ["crop", "squash", "pad"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 3000), (3000, 2)])
def test_extreme_shapes(rule, shape):
    image, preprocess = Image.new("RGB", shape, RED), Preprocess((16, 24), rule)
    assert preprocess.view(image).shape == (16, 24, 3)
    assert preprocess.training_source(image, 1.5).size


def test_the_cache_decodes_once_and_notices_a_changed_or_cut_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TRICKBAG_CACHE", str(tmp_path / "cache"))
    decoded = []
    decode = preprocess_module.decode
    monkeypatch.setattr(preprocess_module, "decode", lambda path, **k: decoded.append(path) or decode(path, **k))
    path = save(np.full((8, 8, 3), 10, np.uint8), tmp_path / "a.bmp")

    def first_value():
        return cached([str(path)], Preprocess((8, 8)), None, "").image(0)[0, 0, 0]

    assert (first_value(), first_value(), len(decoded)) == (10, 10, 1)
    (pixels,) = (tmp_path / "cache").rglob("pixels")
    pixels.write_bytes(pixels.read_bytes()[:20])
    assert (first_value(), len(decoded)) == (10, 2)
    save(np.full((8, 8, 3), 20, np.uint8), path)
    assert first_value() == 20


def test_every_epoch_holds_every_image_once_in_full_batches():
    order = BatchSampler(np.array([0, 0, 0, 1, 1]), batch_size=4, seed=0)
    drawn = np.concatenate([order.batch(step)[0] for step in range(5)]).reshape(4, 5)
    assert (np.sort(drawn) == np.arange(5)).all()
    assert len({tuple(epoch) for epoch in drawn}) > 1


def test_balance_evens_out_an_epoch():
    labels = np.array([0] * 98 + [1] * 2)
    counts = Counter(labels[BatchSampler(labels, 100, seed=0, balance=1).batch(0)[0]])
    assert abs(counts[1] - 50) <= 2


@pytest.fixture
def batches(tmp_path):
    root = make_classes(tmp_path, {"red": 6, "blue": 6}, shape=(30, 40))

    def make(**options):
        recipe = replace(Recipe(size=(16, 16), batch_size=6), **options)
        data = prepare(read_index(root), Preprocess(recipe.size), zoom_for(recipe), 0.2)
        return LabelBatches(data.train, data.classes, recipe, torch.device("cpu")), data

    return make


def test_without_augmentation_training_sees_what_prediction_sees(batches):
    source, data = batches()
    images, targets = source.augmented(0, (16, 16))
    for image, target, place in zip(images, targets, source.draw(0)[0], strict=True):
        sample = data.train.samples[place]
        view = data.preprocess.view(Image.open(sample.path))
        assert np.array_equal((image * 255).round().permute(1, 2, 0), view)
        assert data.classes[target.argmax()] == sample.label


def test_a_step_is_made_without_replaying_earlier_ones(batches):
    options = {
        "crop_area": 0.5,
        "flip": True,
        "mixup": 0.2,
        "cutmix": 1,
        "color_jitter": 0.3,
        "random_erasing": 0.5,
    }
    source, _ = batches(**options)
    in_turn = [source.augmented(step, (16, 16)) for step in range(8)]
    torch.testing.assert_close(batches(**options)[0].augmented(7, (16, 16)), in_turn[7], atol=0, rtol=0)


def test_switching_one_trick_shifts_no_other(batches):
    options = {"crop_area": 0.5, "flip": True, "mixup": 1}
    plain, noisy = (batches(**options, pca_noise=std)[0].augmented(3, (16, 16)) for std in (0, 0.5))
    assert torch.equal(plain[1], noisy[1])
    added = noisy[0] - plain[0]  # One colour an image, if the order, crops, flips and partners are the same.
    assert added.std((2, 3)).max() < 1e-6 < added.abs().max()


EVERY_AUGMENTATION = {
    "crop_area": 0.5,
    "shift": 0.1,
    "flip": True,
    "trivial_augment": True,
    "color_jitter": 0.3,
    "pca_noise": 0.1,
    "random_erasing": 0.5,
    "label_smoothing": 0.1,
}


@pytest.mark.parametrize("mixing", [{}, {"mixup": 1, "cutmix": 1}])
@pytest.mark.parametrize("rows", [slice(0, 3), slice(3, 6), slice(2, 3), slice(0, 5), slice(0, 6)])
def test_rows_of_a_batch_equal_those_of_the_whole_batch(batches, mixing, rows):
    source, _ = batches(**EVERY_AUGMENTATION, **mixing)
    for step in range(6):
        images, targets = source.augmented(step, (16, 16))
        part = source.augmented(step, (16, 16), rows)
        torch.testing.assert_close(part, (images[rows], targets[rows]), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("mixup", "count"), [(0, 2), (1, 3)])
def test_only_the_rows_asked_for_and_one_partner_are_cut(batches, monkeypatch, mixup, count):
    cut, resample = [], tricks.resample
    monkeypatch.setattr(tricks, "resample", lambda *given: cut.append(len(given[3])) or resample(*given))
    batches(mixup=mixup)[0].augmented(0, (16, 16), slice(0, 2))
    assert cut == [count]
