"""No default flip, crop or change of colour spoils a label."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from rectangles import DENSE, coco, write

import trickbag
from trickbag.tasks.classification.batches import LabelBatches

ARROW = [(0, 4), (8, 4), (8, 0), (16, 7), (8, 14), (8, 10), (0, 10)]


def arrow(rng):
    """It points right, from anywhere, at any size."""
    image = Image.fromarray(rng.integers(200, 256, (48, 48), dtype=np.uint8))
    points = np.array(ARROW) * rng.uniform(1.2, 1.8) + rng.uniform(0, 18, 2)
    ImageDraw.Draw(image).polygon(points.ravel().tolist(), fill=int(rng.integers(80)))
    return image


def spot(rng):
    """A round one, in the right half."""
    image = Image.fromarray(rng.integers(200, 256, (48, 48), dtype=np.uint8))
    ImageDraw.Draw(image).circle((rng.uniform(32, 40), rng.uniform(16, 32)), 7, fill=0)
    return image


def save(root, **kinds):
    rng = np.random.default_rng(0)
    for name, draw in kinds.items():
        (root / name).mkdir(parents=True)
        for number in range(30):
            draw(rng).save(root / name / f"{number}.png")
    return root


@pytest.mark.parametrize("draw", [arrow, spot])
def test_mirrored_classes_are_told_apart_by_default(draw, train, tmp_path):
    data = save(tmp_path / "data", right=draw, left=lambda rng: ImageOps.mirror(draw(rng)))
    run = train(data, size=32, epochs=20)
    assert (run.recipe.flip, run.metrics["top1"]) == (True, 100)


def test_flips_and_crops_that_are_asked_for_train_the_networks_own_head(train):
    assert not train(flip=True, crop=True).recipe.aux_head


@pytest.mark.parametrize("shape", [(96, 128), (128, 72), (40, 40)])
def test_a_mark_in_a_corner_is_seen_by_the_head_and_in_prediction(train, tmp_path, monkeypatch, shape):
    def plain(rng):
        return Image.fromarray(rng.integers(60, size=shape, dtype=np.uint8))

    def marked(rng):
        ImageDraw.Draw(image := plain(rng)).rectangle((0, 0, shape[1] // 16, shape[0] // 16), 255)
        return image

    batches, augmented = [], LabelBatches.augmented
    monkeypatch.setattr(LabelBatches, "augmented", lambda *given: batches.append(augmented(*given)) or batches[-1])
    run = train(save(tmp_path / "data", defect=marked, good=plain), size=32, epochs=3, label_smoothing=0)
    corners = [float(image[0, 0, 0]) for images, targets in batches for image in images[targets[:, 0] > 0]]
    assert run.recipe.crop
    assert len(corners) > 10
    assert min(corners) > 0.8
    assert run.metadata.preprocess.view(marked(np.random.default_rng(0)).convert("RGB"))[0, 0, 0] > 200


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_boxes_and_masks_tell_left_from_right(tmp_path, task):
    rng = np.random.default_rng(0)
    for split, count in (("train", 32), ("val", 12)):
        boxes = {}
        for number in range(count):
            image, mask = Image.fromarray(rng.integers(40, size=(32, 64), dtype=np.uint8)), Image.new("L", (64, 32))
            left, top, is_right = int(rng.integers(2, 38)), int(rng.integers(2, 10)), number % 2
            tip, base = (left + 24, left) if is_right else (left, left + 24)
            for canvas, fill in ((image, 255), (mask, 1 + is_right)):
                ImageDraw.Draw(canvas).polygon([(tip, top + 10), (base, top), (base, top + 20)], fill)
            for folder, picture in (("images", image), ("masks", mask)):
                (tmp_path / "data" / split / folder).mkdir(parents=True, exist_ok=True)
                picture.save(tmp_path / "data" / split / folder / f"{number}.png")
            boxes[f"{number}.png"] = [(("left", "right")[is_right], left, top, left + 24, top + 20)]
        write(tmp_path / "data" / split / "boxes.json", json.dumps(coco(boxes, {"left": 1, "right": 2})))
    run = trickbag.train(tmp_path / "data", out=tmp_path / "run", task=task, **DENSE | {"epochs": 40})
    assert (run.recipe.flip, run.recipe.color_jitter) == (True, 0)
    assert run.metrics["map50"] > 90 if task == "detect" else run.metrics["miou"] > 75


def test_trivial_augment_spares_the_images_of_the_networks_own_head(train, monkeypatch):
    seen, augmented = [], LabelBatches.augmented
    monkeypatch.setattr(trickbag.tricks, "trivial_augment", lambda images, **_: images * 0)
    monkeypatch.setattr(LabelBatches, "augmented", lambda *a: seen.append(augmented(*a)) or seen[-1])
    train(trivial_augment=True)
    is_own = [targets[:, :3].sum(1) > 0 for _, targets in seen]
    assert [(images.sum((1, 2, 3)) > 0).tolist() for images, _ in seen] == [each.tolist() for each in is_own]
    assert 0 < sum(each.sum() for each in is_own) < 8 * len(seen)
