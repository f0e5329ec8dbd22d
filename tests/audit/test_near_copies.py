"""Edited copies are found; pictures that are merely alike are not."""

import numpy as np
import pytest
from pictures import make_classes
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from scenes import check, names, scene

from trickbag.data.copies import groups
from trickbag.data.demo import demo_folder

EDITS = {
    "encoded": lambda image: image,
    "smaller": lambda image: image.resize((60, 45)),
    "larger": lambda image: image.resize((1400, 1050)),  # decoded at a reduced size
    "squashed": lambda image: image.resize((90, 90)),
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.15),
    "trimmed": lambda image: ImageOps.crop(image, 4),
    "cut": lambda image: ImageOps.crop(image, (9, 0, 0, 0)),
    "mirrored": ImageOps.mirror,
    "all": lambda image: ImageOps.mirror(ImageOps.crop(image, 3)).resize((80, 60)).point(lambda level: level * 0.9),
}


def drawn(draw, background="white"):
    image = Image.new("RGB", (96, 96), background)
    draw(ImageDraw.Draw(image))
    return image


def test_each_edit_is_found_among_other_pictures(tmp_path):
    images = {f"a/{seed:03}.png": scene(seed) for seed in range(600)}  # more than one leaf of the search
    planted = [[f"a/{seed:03}.png", f"b/{name}-{seed}.jpg"] for seed, name in enumerate([*EDITS] * 3)]
    images |= {copy: edit(images[name]) for (name, copy), edit in zip(planted, [*EDITS.values()] * 3, strict=True)}
    result = check(tmp_path, images)
    assert names(result, "duplicates") == names(result, "near_duplicates") == planted
    assert result["exact_duplicates"] == []


def test_a_plain_picture_is_found_when_encoded_again(tmp_path):
    disc = drawn(lambda draw: draw.ellipse((20, 30, 70, 80), "navy"))
    assert names(check(tmp_path, {"a/1.png": disc, "a/2.jpg": disc}), "duplicates") == [["a/1.png", "a/2.jpg"]]


@pytest.mark.parametrize("shape", [(24, 24), (200, 200)])
def test_noise_around_one_colour_is_no_copy(tmp_path, shape):
    assert check(make_classes(tmp_path, {"red": 30, "blue": 30}, shape=shape))["duplicates"] == []


def test_shapes_on_white_differ_by_place_size_and_colour(tmp_path):
    images = {
        f"{kind}/{left}-{side}-{color}.png": drawn(
            lambda draw, kind=kind, box=(left, 20, left + side, 20 + side), color=color: getattr(draw, kind)(box, color)
        )
        for kind in ("ellipse", "rectangle")
        for left in (2, 5, 8, 11)
        for side in (40, 44, 48)
        for color in ("#c03030", "#308030", "#4060e0")
    }
    assert check(tmp_path, images)["duplicates"] == []


def test_trousers_are_not_copies_of_each_other(tmp_path):
    (tmp_path / "trouser").symlink_to(demo_folder() / "train/trouser")
    (tmp_path / "sneaker").symlink_to(demo_folder() / "val/sneaker")
    result = check(tmp_path)
    assert (result["images"], result["duplicates"]) == (805, [])


def test_a_fixed_camera_sees_a_new_object(tmp_path):
    images = {f"a/{left}.png": scene(0) for left in (20, 45, 70)}
    for left, image in zip((20, 45, 70), images.values(), strict=True):
        ImageDraw.Draw(image).ellipse((left, 30, left + 7, 37), "black")
    assert check(tmp_path, images)["duplicates"] == []


def test_a_slow_change_does_not_chain_its_ends(tmp_path):
    frames = {f"a/{step:02}.png": Image.blend(scene(1), scene(2), step / 39) for step in range(40)}
    found = [[int(name[2:4]) for name in group] for group in names(check(tmp_path, frames), "duplicates")]
    assert found
    assert max(max(steps) - min(steps) for steps in found) < 30


def test_flat_images_are_blank_and_only_equal_ones_are_copies(tmp_path):
    images = {f"a/{level}.png": Image.new("L", (20, 20), level) for level in (100, 101, 102)}
    result = check(tmp_path, images | {"a/same.png": images["a/100.png"], "b/1.png": scene(1)})
    assert names(result, "duplicates") == [["a/100.png", "a/same.png"]]
    assert len(result["blank"]) == 4


def test_hundreds_of_copies_make_one_group_with_few_comparisons(tmp_path, monkeypatch):
    compared, matches = [], groups.matches
    monkeypatch.setattr(groups, "matches", lambda *given: compared.append(len(given[-1])) or matches(*given))
    noise = np.random.default_rng(0).integers(-1, 2, (600, 32, 32))
    greys = (np.asarray(scene(0, (32, 32)).convert("L")).clip(1, 254) + noise).astype(np.uint8)
    result = check(tmp_path, {f"a/{number}.png": Image.fromarray(grey) for number, grey in enumerate(greys)})
    assert list(map(len, result["duplicates"])) == [600]
    assert sum(compared) < 5 * 600


@pytest.mark.parametrize("form", ["png", "jpg"])
def test_parts_of_one_design_differ_by_their_grain(tmp_path, form):
    rng, design = np.random.default_rng(0), np.full((160, 160), 170.0)
    design[28::50], design[29::50], design[:, :6], design[:, -6:] = 40, 40, 30, 30
    for number in range(3):
        part = Image.fromarray((design + rng.normal(0, 3, design.shape)).astype(np.uint8))
        (tmp_path / "a").mkdir(exist_ok=True)
        part.save(tmp_path / f"a/{number}.{form}", quality=92)
    part.resize((140, 140), Image.Resampling.LANCZOS).save(tmp_path / "a/copy.jpg", quality=90)
    assert names(check(tmp_path), "duplicates") == [[f"a/2.{form}", "a/copy.jpg"]]


def test_a_small_defect_makes_another_picture(tmp_path):
    good, faulty = scene(0, (256, 256)), scene(0, (256, 256))
    ImageDraw.Draw(faulty).line((100, 100, 106, 104), "black")
    assert check(tmp_path, {"good/1.png": good, "faulty/1.png": faulty})["duplicates"] == []


def test_a_mirror_image_with_another_label_is_no_conflict(tmp_path):
    result = check(tmp_path, {"left/1.png": scene(0), "right/1.png": ImageOps.mirror(scene(0))})
    assert result["duplicates"] == result["conflicts"] == []
