"""Masks of numbers, palettes and colours."""

import json

import numpy as np
import pytest
from pictures import save
from PIL import Image
from rectangles import save_turned, with_palette, write

from trickbag import InputError
from trickbag.data.annotations.pixels import class_map
from trickbag.data.layouts import read_index

PATTERN = np.array([[0, 0, 1, 2], [0, 1, 1, 2]], np.uint8)
PAINTS = np.array([(0, 0, 0), (200, 0, 0), (0, 0, 200)], np.uint8)


def lay_out(root, *masks, images="images/{}.jpg", where="masks/{}.png"):
    for number, mask in enumerate(masks):
        mask = mask if isinstance(mask, Image.Image) else Image.fromarray(mask)
        save(np.zeros((mask.height, mask.width, 3), np.uint8), root / images.format(number))
        (root / where).parent.mkdir(parents=True, exist_ok=True)
        mask.save(root / where.format(number))
    return root


def read(root):
    index = read_index(root)
    return index.classes, [class_map(sample, index.legend, index.classes).tolist() for sample in index.samples]


@pytest.mark.parametrize(
    "mask",
    [PATTERN, PATTERN.astype(np.uint16), np.dstack([PATTERN] * 3), with_palette(PATTERN, PAINTS[::-1])],
    ids=["grey", "16 bits", "grey as RGB", "palette"],
)
def test_numbers_are_kept(tmp_path, mask):
    assert read(lay_out(tmp_path, mask)) == (["0", "1", "2"], [PATTERN.tolist()])


def test_voc_palettes_keep_their_indices_and_ignore_255(tmp_path):
    mask = with_palette([[0, 15, 255, 2]], np.random.default_rng(0).integers(256, size=(256, 3)))
    lay_out(tmp_path, mask, mask, images="JPEGImages/{}.jpg", where="SegmentationClass/{}.png")
    save(PATTERN, tmp_path / "SegmentationObject/0.png")
    write(tmp_path / "ImageSets/Segmentation/train.txt", "0")
    write(tmp_path / "ImageSets/Segmentation/val.txt", "1")
    assert read(tmp_path) == (["0", "2", "15"], [[[0, 2, 255, 1]]] * 2)
    assert [sample.split for sample in read_index(tmp_path).samples] == ["train", "val"]


@pytest.mark.parametrize("where", ["masks/{}.png", "masks/{}_mask.png", "masks/{}.jpg"])
def test_0_and_255_are_two_classes(tmp_path, where):
    half = np.repeat([[0] * 9 + [1] * 7], 8, axis=0).astype(np.uint8)
    assert read(lay_out(tmp_path, half * 255, half * 0, where=where)) == (
        ["0", "255"],
        [half.tolist(), (half * 0).tolist()],
    )


def test_palettes_that_disagree_are_read_by_colour(tmp_path):
    lay_out(tmp_path, with_palette(PATTERN, PAINTS), with_palette(2 - PATTERN, PAINTS[::-1]))
    assert read(tmp_path) == (["#000000", "#0000c8", "#c80000"], [np.array([0, 2, 1])[PATTERN].tolist()] * 2)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.json", json.dumps({"sky": "#000000", "road": "#C80000", "ignore": ["#0000c8", "#ffffff"]})),
        ("classes.json", json.dumps({"sky": [0, 0, 0], "road": [[200, 0, 0], "#ff0000"], "Ignore": [[0, 0, 200]]})),
        ("labelmap.txt", "# label:color_rgb:parts:actions\r\nsky:0,0,0::\nroad:200,0,0::\n\nignore:0,0,200::\n"),
    ],
)
def test_a_legend_of_colours_holds_for_rgb_and_palette_masks(tmp_path, name, text):
    lay_out(tmp_path, PAINTS[PATTERN], with_palette(2 - PATTERN, PAINTS[::-1]))
    write(tmp_path / name, text)
    assert read(tmp_path) == (["sky", "road"], [np.array([0, 1, 255])[PATTERN].tolist()] * 2)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.json", '["sky", "road", "sea", "unused"]'),
        ("classes.json", '{"sky": 0, "road": 1, "sea": "2"}'),
        ("classes.json", '{"0": "sky", "1": "road", "2": "sea"}'),
        ("train/_classes.csv", "Pixel Value, Class\n0, sky\n1, road\n2, sea"),
    ],
)
def test_a_legend_names_numbers_in_roboflows_layout(tmp_path, name, text):
    lay_out(tmp_path, PATTERN, images="train/{}.rf.a1.jpg", where="train/{}.rf.a1_mask.png")
    write(tmp_path / name, text)
    assert read(tmp_path) == (["sky", "road", "sea"], [PATTERN.tolist()])


def test_splits_may_lie_within_images_and_annotations(tmp_path):
    for mask, split in ((PATTERN, "training"), (2 - PATTERN, "validation")):
        lay_out(tmp_path, mask, images=f"images/{split}/{{}}.jpg", where=f"annotations/{split}/{{}}.png")
    assert read(tmp_path)[1] == [PATTERN.tolist(), (2 - PATTERN).tolist()]
    assert [sample.split for sample in read_index(tmp_path).samples] == ["train", "val"]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_masks_follow_a_photo_that_lies_on_its_side(tmp_path, orientation):
    for name in ("upright", "stored", "tagged"):
        stored = save_turned(PATTERN, tmp_path / f"images/{name}.png", orientation)
    save(PATTERN, tmp_path / "masks/upright.png")
    save(stored.copy(), tmp_path / "masks/stored.png")
    save_turned(PATTERN, tmp_path / "masks/tagged.png", orientation)
    assert read(tmp_path)[1] == [PATTERN.tolist()] * 3


def test_a_bad_mask_or_legend_is_named(tmp_path):
    mask = lay_out(tmp_path, PAINTS[PATTERN]) / "masks/0.png"
    for legend, message in [
        ('{"sky": "#000000", "road": "#c80000"}', "0.png has values.*#0000c8"),
        ('{"sky": "#000000", "road": 1}', "classes.json.*either a number or a colour"),
        ('{"sky": "#000000", "road": "#000000"}', "classes.json.*both sky and road"),
        ('{"sky": "blue"}', "classes.json.*'blue'"),
    ]:
        write(tmp_path / "classes.json", legend)
        with pytest.raises(InputError, match=message):
            read_index(tmp_path)
    (tmp_path / "classes.json").unlink()
    save(PATTERN[:, 1:].copy(), mask)
    with pytest.raises(InputError, match=r"0.png is 3x2 pixels.*4x2"):
        read_index(tmp_path)
    mask.write_bytes(mask.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"Cannot read.*0.png"):
        read_index(tmp_path)


def test_blurred_masks_are_refused(tmp_path):
    smoothed = np.zeros((100, 100), np.uint8)
    smoothed[50], smoothed[51:] = np.arange(100), 255
    with pytest.raises(InputError, match="smoothing"):
        read_index(lay_out(tmp_path / "edges", smoothed))
    with pytest.raises(InputError, match="is a JPEG"):
        read_index(lay_out(tmp_path / "jpeg", PATTERN.repeat(8, 0).repeat(8, 1), where="masks/{}.jpg"))


def test_the_mask_of_an_upside_down_photo_follows_the_other_masks(tmp_path):
    for name, orientation in (("sideways", 6), ("upside down", 3)):
        save(save_turned(PATTERN, tmp_path / f"images/{name}.png", orientation).copy(), tmp_path / f"masks/{name}.png")
    assert read(tmp_path)[1] == [PATTERN.tolist()] * 2


def test_white_is_one_class_in_grey_and_palette_masks(tmp_path):
    shape = PATTERN.clip(0, 1)
    lay_out(tmp_path, shape * 255, with_palette(shape, [(0, 0, 0), (255, 255, 255)]))
    assert read(tmp_path)[1] == [shape.tolist()] * 2


def test_255_is_never_ignored_in_silence(tmp_path, capfd):
    lay_out(tmp_path / "three", np.array([0, 128, 255], np.uint8)[PATTERN])
    assert read(tmp_path / "three")[0] == ["0", "128"]
    assert "25.0% of the masks' pixels" in capfd.readouterr().err

    models = read_index(lay_out(tmp_path / "0 and 1", PATTERN.clip(0, 1))).legend
    with pytest.raises(InputError, match="the model does not list: 255"):
        read_index(lay_out(tmp_path / "0 and 255", PATTERN.clip(0, 1) * 255), "segment", models)


def test_numbers_in_palettes_that_disagree_are_doubted(tmp_path, capfd):
    write(tmp_path / "classes.json", '["a", "b", "c"]')
    for other, is_doubted in ((PAINTS, False), (PAINTS[::-1], True)):
        read(lay_out(tmp_path, with_palette(PATTERN, PAINTS), with_palette(PATTERN, other)))
        assert ("palettes differ" in capfd.readouterr().err) == is_doubted


@pytest.mark.parametrize("mask", [PATTERN.astype(np.float32) / 2, PATTERN.astype(np.int32) - 1], ids=["soft", "-1"])
def test_fractions_and_negative_numbers_are_refused(tmp_path, mask):
    with pytest.raises(InputError, match=r"0\.tif must hold whole numbers"):
        read(lay_out(tmp_path, mask, where="masks/{}.tif"))


def test_masks_under_other_names_are_read_or_pointed_out(tmp_path, capfd):
    assert read(lay_out(tmp_path / "a", PATTERN, where="GT/{}.png"))[1] == [PATTERN.tolist()]
    read_index(lay_out(tmp_path / "b", PATTERN, images="all_images/{}.jpg", where="all_masks/{}.png"))
    assert "name the folders images/ and masks/" in capfd.readouterr().err
    for name in ("benign", "malignant"):
        lay_out(tmp_path / "c" / name, PATTERN, images="{}.png", where="{}_mask.png")
    read_index(tmp_path / "c", "classify")
    assert "2 files as images that look like masks" in capfd.readouterr().err
