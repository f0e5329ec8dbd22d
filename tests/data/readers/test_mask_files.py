"""Masks of numbers, palettes and colours."""

import io
import json
import os

import numpy as np
import pytest
from pictures import make_classes, save
from PIL import Image, ImageFilter
from rectangles import save_turned, scene, with_palette, write

from trickbag import InputError
from trickbag.data.annotations.pixels import class_map
from trickbag.data.index import DataOptions
from trickbag.data.readers import masks as masks_module
from trickbag.data.readers import read_index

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
        ("classes.json", '{"sky": 0, "road": 1.0, "sea": "2"}'),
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


def disc():
    return (np.hypot(*np.mgrid[-24:24, -24:24]) < 12).astype(np.uint8)


def once_a_jpeg(mask):
    mask.save(file := io.BytesIO(), "JPEG", quality=90)
    return Image.open(file)


BLURS = {
    "enlarged": lambda mask: mask.resize((96, 96), Image.Resampling.BILINEAR),
    "halved": lambda mask: mask.reduce(2),
    "sharp filter": lambda mask: mask.resize((70, 70), Image.Resampling.LANCZOS),
    "feathered": lambda mask: mask.filter(ImageFilter.GaussianBlur(1)),
    "compressed": once_a_jpeg,
}


@pytest.mark.parametrize("blur", BLURS.values(), ids=BLURS)
@pytest.mark.parametrize(
    ("paint", "classes"), [(255, ["0", "255"]), (128, ["0", "128"]), ((200, 0, 0), ["#000000", "#c80000"])]
)
def test_two_tone_masks_stay_two_classes_however_they_were_blurred(tmp_path, blur, paint, classes):
    found, (mask,) = read(lay_out(tmp_path, blur(Image.fromarray(np.multiply.outer(disc(), paint).astype(np.uint8)))))
    assert len(found) == 2
    assert found == classes or blur is once_a_jpeg  # JPEG may move a flat tone by a level.
    assert np.mean(mask) == pytest.approx(disc().mean(), abs=0.01)


def test_noise_near_black_and_white_means_what_the_list_says_of_those(tmp_path):
    noise = np.random.default_rng(0).integers(4, size=(48, 48)) * (np.arange(48) % 5 == 0)
    lay_out(tmp_path, np.where(disc(), 255 - noise, noise).astype(np.uint8))
    write(tmp_path / "classes.json", '{"skin": 0, "mole": 255}')
    assert read(tmp_path) == (["skin", "mole"], [disc().tolist()])


@pytest.mark.parametrize(("outline", "inside", "classes"), [(128, 255, "0 128 255"), (1, 2, "0 1 2"), (255, 1, "0 1")])
def test_a_thin_outline_is_no_blur(tmp_path, outline, inside, classes):
    mask = np.where(disc(), inside, np.roll(disc(), 1, 0) * outline).astype(np.uint8)
    assert read(lay_out(tmp_path, mask))[0] == classes.split()


@pytest.mark.parametrize("numbers", [(11, 81, 82), (0, 100, 101, 102), (0, 253, 254)])
def test_classes_with_close_numbers_are_no_blur(tmp_path, numbers):
    stripes = np.tile(np.array(numbers, np.uint8).repeat(12), (32, 1))
    assert read(lay_out(tmp_path, stripes))[0] == list(map(str, numbers))


def test_masks_of_1_beside_masks_of_255_are_refused(tmp_path):
    with pytest.raises(InputError, match="1 and others 255"):
        read(lay_out(tmp_path, disc(), disc() * 255))


@pytest.mark.parametrize(
    ("image", "first", "second", "choice"),
    [
        ("images/1.tif", "mask/1_mask.gif", "1st_manual/1_manual1.gif", "1st_manual"),
        (
            "train/images/21_training.tif",
            "train/mask/21_training_mask.gif",
            "train/1st_manual/21_manual1.gif",
            "1st_manual",
        ),
        ("images/1.jpg", "masks/car/1.png", "masks/road/1.png", "masks/road"),
        ("images/1.jpg", "masks/1.png", "labels/1.png", "{}/labels"),
        ("images/1.jpg", "masks/1.png", "expert B/1.png", "Expert B"),
        ("scan (1).png", "scan (1)_mask.png", "scan (1)_lesion.png", "*_lesion.png"),
    ],
)
def test_the_user_chooses_among_several_masks(tmp_path, image, first, second, choice):
    wanted = photographed(tmp_path, image, second)
    save(np.triu(np.full_like(wanted, 255, np.uint8)), tmp_path / first)
    with pytest.raises(InputError, match=r"several masks.*--masks"):
        read_index(tmp_path)
    index = read_index(tmp_path, DataOptions(masks=choice.format(tmp_path)))
    assert [class_map(sample, index.legend, index.classes).tolist() for sample in index.samples] == [wanted]
    assert str(tmp_path) not in index.masks


def test_an_ignored_class_is_not_trained_on_or_scored(tmp_path):
    index = read_index(lay_out(tmp_path, PATTERN), DataOptions(ignore=("2",)))
    assert class_map(index.samples[0], index.legend, index.classes).tolist() == [[0, 0, 1, 255], [0, 1, 1, 255]]
    with pytest.raises(InputError, match="--ignore 11 cannot apply: the classes are 0, 1, 2"):
        read_index(tmp_path, DataOptions(ignore=("11",)))


def test_blurred_masks_of_more_tones_are_refused(tmp_path):
    smoothed = Image.fromarray((disc() * 100 + np.roll(disc(), 20, 1) * 100).astype(np.uint8)).resize((90, 90))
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


@pytest.mark.parametrize("shades", [(0, 128, 255), (0, 85, 170, 255), (100, 200, 255)])
def test_white_among_shades_of_grey_is_a_class(tmp_path, shades):
    assert read(lay_out(tmp_path, np.array([shades], np.uint8))) == ([*map(str, shades)], [[[*range(len(shades))]]])


def test_255_is_never_ignored_in_silence(tmp_path, capfd):
    lay_out(tmp_path / "three", np.array([0, 20, 255], np.uint8)[PATTERN])
    assert read(tmp_path / "three")[0] == ["0", "20"]
    assert "25.0% of the masks' pixels" in capfd.readouterr().err

    models = read_index(lay_out(tmp_path / "0 and 1", PATTERN.clip(0, 1))).legend
    with pytest.raises(InputError, match="the model does not list: 255"):
        read_index(lay_out(tmp_path / "0 and 255", PATTERN.clip(0, 1) * 255), DataOptions("segment"), models)


def test_a_list_of_numbers_is_refused_for_palettes_that_were_shuffled(tmp_path):
    write(tmp_path / "classes.json", '["a", "b", "c"]')
    for other in (PAINTS, PAINTS // 2):
        lay_out(tmp_path, with_palette(PATTERN, PAINTS), with_palette(PATTERN, other))
        assert read(tmp_path)[1] == [PATTERN.tolist()] * 2
    with pytest.raises(InputError, match="one colour different numbers"):
        read(lay_out(tmp_path, with_palette(PATTERN, PAINTS), with_palette(2 - PATTERN, PAINTS[::-1])))


@pytest.mark.parametrize("mask", [PATTERN.astype(np.float32) / 2, PATTERN.astype(np.int32) - 1], ids=["soft", "-1"])
def test_fractions_and_negative_numbers_are_refused(tmp_path, mask):
    with pytest.raises(InputError, match=r"0\.tif must hold whole numbers"):
        read(lay_out(tmp_path, mask, where="masks/{}.tif"))


def photographed(root, image, mask, seed=0):
    pixels, _, labels = scene(np.random.default_rng(seed))
    save(pixels, root / image)
    save(labels, root / mask)
    return labels.tolist()


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}_images/1.jpg", "{}_masks/1.png"),
        ("images_{}/1.jpg", "labels_{}/1.png"),
        ("{}Images/1.jpg", "{}Masks/1_Mask.PNG"),
        ("cell imgs {}/1.jpg", "cell mask images {}/1.png"),
        ("img_dir/{}/1.jpg", "ann_dir/{}/1.png"),
        ("{}/1.jpg", "{}_labels/1_L.png"),
        ("{}/1.jpg", "{}annot/1.png"),
        ("{}/all_images/1.jpg", "{}/all_masks/1_seg.png"),
        ("{}/Images/1.jpg", "{}/GT/1.png"),
        ("{}/frames/1.jpg", "{}/Ground Truth/1_segmentation.png"),
        ("{}/input/clip/1.jpg", "{}/target/clip/1.png"),
        ("{}/X/1.jpg", "{}/Y/1.png"),
        ("{}/Bilder/1.jpg", "{}/Masken/1.png"),
        ("{}/1.jpg", "{}/masks/1.png"),
        ("{}/patient/1.tif", "{}/patient/1_mask.tif"),
    ],
)
def test_masks_are_found_under_the_names_that_people_use(tmp_path, image, mask):
    splits = ["train", "val"]
    masks = [photographed(tmp_path, image.format(name), mask.format(name), seed) for seed, name in enumerate(splits)]
    assert read(tmp_path) == (["0", "1", "2"], masks)
    assert [sample.split for sample in read_index(tmp_path).samples] == splits


def test_masks_are_told_from_scans_that_are_mostly_black(tmp_path):
    scan = np.zeros((60, 60), np.uint8)
    scan[:10, :10] = np.arange(100).reshape(10, 10)
    save(scan, tmp_path / "scans/1.png")
    save((scan > 50).astype(np.uint8), tmp_path / "masks/1.png")
    assert read(tmp_path) == (["0", "1"], [(scan > 50).astype(int).tolist()])


@pytest.mark.parametrize("names", [("with_mask", "without_mask"), ("face", "mask"), ("face_images", "mask_images")])
def test_photos_of_masks_are_classes(tmp_path, names):
    assert read_index(make_classes(tmp_path, dict.fromkeys(names, 2), shape=(48, 48))).classes == list(names)


@pytest.mark.parametrize(("image", "mask"), [("1.png", "1_mask.png"), ("images/1.png", "masks/1.png")])
def test_a_classifier_is_not_trained_on_masks(tmp_path, image, mask):
    for name in ("benign", "malignant"):
        photographed(tmp_path / name, image, mask)
    assert read_index(tmp_path).task == "segment"
    index = read_index(tmp_path, DataOptions("classify"))
    assert [index.relative(sample) for sample in index.samples] == [f"benign/{image}", f"malignant/{image}"]


def test_a_folder_of_masks_among_classes_is_a_class_only_on_request(tmp_path):
    photographed(make_classes(tmp_path, {"blue": 2, "red": 2}), "red/a.png", "masks/a.png")
    with pytest.raises(InputError, match="masks would be a class"):
        read_index(tmp_path)
    assert read_index(tmp_path, DataOptions("classify")).classes == ["blue", "masks", "red"]


def test_masks_are_decoded_again_only_when_one_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("TRICKBAG_CACHE", str(tmp_path / "cache"))
    root, decoded, read_mask = lay_out(tmp_path / "data", PATTERN, PAINTS[PATTERN]), [], masks_module.read_mask
    monkeypatch.setattr(masks_module, "read_mask", lambda path: decoded.append(path) or read_mask(path))
    first = read_index(root)
    assert (read_index(root), len(decoded)) == (first, 2)
    for catalog in (tmp_path / "cache").rglob("catalog.npz"):
        os.truncate(catalog, catalog.stat().st_size // 2)
    assert (read_index(root), len(decoded)) == (first, 4)
    save(PATTERN * 0, root / "masks/1.png")
    assert read(root)[1] == [PATTERN.tolist(), (PATTERN * 0).tolist()]
