"""Flips are on by default, unless they would turn one class into another."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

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
def test_mirrored_classes_are_told_apart_by_default(draw, train, tmp_path, capsys):
    data = save(tmp_path / "data", right=draw, left=lambda rng: ImageOps.mirror(draw(rng)))
    run = train(data, size=32, epochs=20)
    assert "the images of left look like right, so flips are off" in capsys.readouterr().err
    assert not run.recipe.flip
    assert run.metrics["top1"] == 100
    assert train(data, flip=True).recipe.flip


def test_classes_that_only_face_one_way_keep_their_flips(train, tmp_path):
    assert train(save(tmp_path / "data", arrow=arrow, spot=spot)).recipe.flip
