"""VOC and COCO files as tools write them, and what is wrong with them."""

import json

import numpy as np
import pytest
from pictures import make_classes, noisy, save
from rectangles import coco, make_boxes, make_masks, save_turned, voc_object, write, write_voc

from trickbag import InputError
from trickbag.data import index as index_module
from trickbag.data.dataset import training_classes
from trickbag.data.index import DataOptions
from trickbag.data.readers import read_index

CAT = ("cat", 2, 3, 12, 13)


def picture(path, shape=(20, 30)):
    return save(noisy((100, 100, 100), np.random.default_rng(0), shape), path)


def contents(root, task=None):
    index = read_index(root, DataOptions(task))
    return {(index.relative(s), s.split): [(box.label, *box.corners) for box in s.boxes] for s in index.samples}


def test_sloppy_voc_takes_its_size_from_the_image_and_drops_empty_boxes(tmp_path, capfd):
    picture(tmp_path / "a.jpg")
    picture(tmp_path / "other.jpg")
    part = voc_object("head", 1, 1, 3, 3).replace("object>", "part>")
    objects = [
        voc_object(" person\n", 1.5, 2.25, 40, 10, extra=part),
        voc_object("person", 5, 5, 5, 9),
        voc_object("person", 35, 5, 45, 9),
        voc_object("cat", 9, 8, 4, 2, extra="<difficult>1</difficult>"),
    ]
    write_voc(tmp_path / "a.xml", objects, filename="other.jpg", shape=(0, 0))
    assert contents(tmp_path) == {("a.jpg", None): [("person", 1.5, 2.25, 30, 10), ("cat", 4, 2, 9, 8)]}
    assert [box.difficult for box in read_index(tmp_path).samples[0].boxes] == [False, True]
    notes = capfd.readouterr().err
    assert "Dropped 2 boxes" in notes
    assert "images without an annotation (1)" in notes


def test_the_name_in_a_voc_file_counts_where_its_own_finds_nothing(tmp_path):
    picture(tmp_path / "images/photo.v2.jpg")
    write_voc(tmp_path / "annotations/7.xml", [CAT], filename=r"C:\Users\me\photo.v2.jpg")
    assert contents(tmp_path) == {("images/photo.v2.jpg", None): [CAT]}


def test_the_original_voc_layout_follows_its_lists(tmp_path, capfd):
    base = tmp_path / "VOCdevkit/VOC2007"
    for name in "abcde":
        picture(base / f"JPEGImages/{name}.jpg")
        write_voc(base / f"Annotations/{name}.xml", [CAT])
    for name, text in {"trainval": "a\r\nb\r\nc\r\n", "val": "\ufeffb \n\n", "test": "d.jpg", "cat_val": "a 1"}.items():
        write(base / f"ImageSets/Main/{name}.txt", text)
    write(base / "ImageSets/Layout/val.txt", "a")
    splits = {path[-5]: split for path, split in contents(tmp_path)}
    assert splits == {"a": "train", "b": "val", "c": "train", "d": "test"}
    assert "e.xml" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("image", "annotation"),
    [("{}/1.png", "{}/1.xml"), ("{}/images/1.png", "{}/labels/1.xml"), ("images/{}/1.png", "annotations/{}/1.xml")],
)
def test_equal_names_in_two_splits_keep_their_own_boxes(tmp_path, image, annotation):
    for left, folder in enumerate(("train", "valid")):
        picture(tmp_path / image.format(folder))
        write_voc(tmp_path / annotation.format(folder), [("cat", left, 0, 9, 9)])
    expected = {(image.format("train"), "train"): [("cat", 0, 0, 9, 9)]}
    assert contents(tmp_path) == expected | {(image.format("valid"), "val"): [("cat", 1, 0, 9, 9)]}
    (tmp_path / image.format("valid")).unlink()
    assert contents(tmp_path) == expected


@pytest.mark.parametrize(
    ("image", "file", "split"),
    [
        ("val2017/1.jpg", "annotations/instances_val2017.json", "val"),
        ("images/Train/1.jpg", "annotations/instances_Train.json", "train"),
        ("images/default/1.jpg", "annotations/instances_default.json", None),
        ("valid/1.jpg", "valid/_annotations.coco.json", "val"),
        ("images/1.jpg", "result.json", None),
    ],
)
def test_coco_as_its_authors_and_tools_lay_it_out(tmp_path, image, file, split):
    picture(tmp_path / image)
    write(tmp_path / file, "\ufeff" + json.dumps(coco({"1.jpg": [CAT]}, {"cat": 3})))
    write(tmp_path / "annotations/captions_val2017.json", '{"images": [], "annotations": [{"caption": "A cat"}]}')
    write(tmp_path / "notes.json", "[1, 2]")
    assert contents(tmp_path) == {(image, split): [CAT]}


def test_coco_keeps_category_zero_crowds_and_empty_images(tmp_path):
    content = coco({"1.jpg": [CAT, ("dog", 0, 0, 30, 20)], "2.jpg": []}, {"cat": 0, "dog": 7, "unused": 9})
    content["annotations"][1]["iscrowd"] = 1
    write(tmp_path / "labels.json", json.dumps(content))
    for name in ("1.jpg", "2.jpg"):
        picture(tmp_path / name)
    index = read_index(tmp_path)
    assert index.classes == ["cat", "dog"]
    assert [[box.crowd for box in sample.boxes] for sample in index.samples] == [[False, True], []]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("drawn_upright", [True, False])
def test_boxes_follow_a_photo_that_lies_on_its_side(tmp_path, orientation, drawn_upright):
    upright = np.zeros((20, 30), np.uint8)
    upright[3:13, 2:12] = 255
    stored = save_turned(upright, tmp_path / "a.png", orientation)
    seen = upright if drawn_upright else stored
    rows, columns = np.nonzero(seen)
    write_voc(
        tmp_path / "a.xml", [("cat", columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)], "", seen.shape
    )
    assert contents(tmp_path) == {("a.png", None): [CAT]}


def test_boxes_follow_a_png_whose_exif_comes_after_its_pixels(tmp_path):
    save_turned(np.zeros((20, 30), np.uint8), path := tmp_path / "a.png", 6)
    content = path.read_bytes()
    exif, pixels, end = (content.index(name) - 4 for name in (b"eXIf", b"IDAT", b"IEND"))
    path.write_bytes(content[:exif] + content[pixels:end] + content[exif:pixels] + content[end:])
    write_voc(tmp_path / "a.xml", [("cat", 3, 18, 13, 28)], shape=(30, 20))
    assert contents(tmp_path) == {("a.png", None): [CAT]}


def coco_with(**changes):
    content = coco({"a.jpg": [CAT]}, {"cat": 1})
    content["annotations"][0] |= changes
    return json.dumps(content)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.xml", "<annotation><object>", "line 1"),
        ("a.xml", "", "no element"),
        ("a.xml", f"<annotation>{voc_object('cat', 1, '2,5', 3, 4)}</annotation>", "2,5"),
        ("a.xml", f"<annotation>{voc_object('cat', 1, 'nan', 3, 4)}</annotation>", "four numbers"),
        ("a.xml", f"<annotation>{voc_object('', 1, 2, 3, 4)}</annotation>", "no class name"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY e "cat">]><annotation>&e;</annotation>', "entities"),
        ("a.xml", "<annotations><version>1.1</version></annotations>", "Export the task as"),
        ("a.json", coco_with()[:-9], "line 1"),
        ("a.json", coco_with(category_id=5), "category_id 5"),
        ("a.json", coco_with(image_id=5), "image_id 5"),
        ("a.json", coco_with(bbox=[1, 2, 3]), "annotation 1"),
        ("a.json", '{"images": [], "annotations": []}', "'categories' is missing"),
        ("a.json", '{"images": 3, "annotations": [], "categories": []}', "not a valid COCO"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, text, cause):
    picture(tmp_path / "a.jpg")
    write(tmp_path / name, text)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_index(tmp_path)


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(index_module, "MAX_LABEL_FILE", 100)
    with pytest.raises(InputError, match=r"coco.json.*limit"):
        read_index(make_boxes(tmp_path, {"train": 2}))


def test_contradictions_are_refused(tmp_path):
    write_voc(tmp_path / "train/a.xml", [CAT])
    picture(tmp_path / "val/b.jpg")
    with pytest.raises(InputError, match=r"None of the annotations has its image.*a.xml"):
        read_index(tmp_path)
    picture(tmp_path / "train/a.jpg")
    write_voc(tmp_path / "val/b.xml", [("dog", 1, 1, 5, 5)])
    with pytest.raises(InputError, match="val but not in train: the class dog"):
        training_classes(read_index(tmp_path))
    write(tmp_path / "train/a.json", coco_with())
    with pytest.raises(InputError, match="both Pascal VOC boxes and COCO boxes"):
        read_index(tmp_path)
    for file in tmp_path.glob("*/*.xml"):
        file.unlink()
    write(tmp_path / "train/b.json", coco_with())
    with pytest.raises(InputError, match="described twice"):
        read_index(tmp_path)


def test_the_task_is_recognised_unless_the_layout_is_ambiguous(tmp_path, capfd):
    assert read_index(make_boxes(tmp_path / "boxes", {"train": 2})).task == "detect"
    both = make_masks(tmp_path / "both", {"train": 2})
    assert read_index(both).task == "segment"
    with pytest.raises(InputError, match="segmentation data"):
        read_index(both, DataOptions("classify"))
    write_voc(both / "train/annotations/0.xml", [CAT])
    with pytest.raises(InputError, match="--task detect or --task segment"):
        read_index(both)
    assert contents(both, "detect") == {("train/images/0.png", "train"): [CAT]}

    classes = make_classes(tmp_path / "classes", {"red": 2, "blue": 2})
    write_voc(classes / "red/0.xml", [CAT])
    write(classes / "notes.json", "not JSON")
    assert read_index(classes).classes == ["blue", "red"]
    assert "--task detect" in capfd.readouterr().err
    with pytest.raises(InputError, match="has no masks"):
        read_index(classes, DataOptions("segment"))


@pytest.mark.parametrize("orientation", [2, 3, 4, 6])
@pytest.mark.parametrize("witness", ["stored", "upright", None])
def test_boxes_of_a_photo_whose_size_cannot_tell_follow_the_other_photos(tmp_path, orientation, witness, capfd):
    photos = {"square": ((20, 20), orientation)} | ({"wide": ((20, 30), 8)} if witness else {})
    for name, (shape, turn) in photos.items():
        upright = np.zeros(shape, np.uint8)
        upright[3:13, 2:12] = 255
        stored = save_turned(upright, tmp_path / f"{name}.png", turn)
        seen = stored if witness == "stored" else upright
        rows, columns = np.nonzero(seen)
        box = "cat", columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        write_voc(tmp_path / f"{name}.xml", [box], "", seen.shape)
    assert list(contents(tmp_path).values()) == [[CAT]] * len(photos)
    assert ("EXIF turns 1 of the images" in capfd.readouterr().err) == (witness is None)


def test_boxes_in_other_units_do_not_pass_in_silence(tmp_path, capfd):
    picture(tmp_path / "a.jpg")
    write(tmp_path / "boxes.json", coco_with(bbox=[0.5, 0.5, 0.25, 0.25]))
    with pytest.raises(InputError, match=r"boxes\.json are shares of the image"):
        read_index(tmp_path)
    content = coco({"a.jpg": [CAT, CAT]}, {"cat": 1})
    for bbox, is_noted in (([15, 10, 10, 8], False), ([15, 10, 25, 18], True)):
        content["annotations"] = [annotation | {"bbox": bbox} for annotation in content["annotations"]]
        read_index(write(tmp_path / "boxes.json", json.dumps(content)).parent)
        assert ("2 boxes reach far beyond" in capfd.readouterr().err) == is_noted


def test_names_that_differ_only_in_case_are_classes_only_on_request(tmp_path, capfd):
    picture(tmp_path / "a.jpg")
    write_voc(tmp_path / "a.xml", [CAT, ("Cat", *CAT[1:])])
    with pytest.raises(InputError, match="'Cat' and 'cat'"):
        read_index(tmp_path)
    assert read_index(tmp_path, DataOptions("detect")).classes == ["Cat", "cat"]
    assert "look alike" in capfd.readouterr().err


def test_a_photo_named_like_a_mask_keeps_its_boxes(tmp_path):
    for name in ("man", "man_mask"):
        write_voc(picture(tmp_path / f"{name}.jpg").with_suffix(".xml"), [CAT])
    assert contents(tmp_path) == {("man.jpg", None): [CAT], ("man_mask.jpg", None): [CAT]}


def test_previews_beside_the_images_make_no_classes(tmp_path):
    for folder in ("JPEGImages", "AnnotationsVisualization"):
        picture(tmp_path / folder / "a.jpg")
    write_voc(tmp_path / "Annotations/a.xml", [CAT])
    assert contents(tmp_path) == {("JPEGImages/a.jpg", None): [CAT]}


@pytest.mark.parametrize("form", ["coco", "voc"])
@pytest.mark.parametrize("folders", [("batch 1", "batch 2"), ("Cat", "Dog")])
def test_folders_with_boxes_are_classes_only_if_the_boxes_agree(tmp_path, form, folders, capfd):
    boxes = {f"{folder}/a.jpg": [CAT] for folder in folders}
    for name in boxes:
        path = picture(tmp_path / name)
        if form == "voc":
            write_voc(path.with_suffix(".xml"), [CAT])
    if form == "coco":
        write(tmp_path / "annotations.json", json.dumps(coco(boxes, {"cat": 1})))
    if "Cat" in folders:
        assert read_index(tmp_path).classes == ["Cat", "Dog"]
        assert "--task detect" in capfd.readouterr().err
    else:
        with pytest.raises(InputError, match="--task detect or --task classify"):
            read_index(tmp_path)
    assert contents(tmp_path, "detect") == {(name, None): [CAT] for name in boxes}
    assert read_index(tmp_path, DataOptions("classify")).classes == list(folders)


UNREAD = {
    "YOLO's format": (".txt", "0 0.5 0.5 0.2 0.2\n"),
    "YOLO's": (".TXT", "\ufeff\r\n12\t.1\t1e-05\t0.3\t0.2\t0.3\t0.4"),
    "LabelMe's format": (".json", '{"version": "5.4", "flags": {}, "shapes": [], "imagePath": "a.jpg"}'),
}


@pytest.mark.parametrize("task", [None, "detect", "segment"])
@pytest.mark.parametrize("form", UNREAD)
@pytest.mark.parametrize(
    ("image", "labels", "folders"),
    [
        ("{}/images/a", "{}/labels/a", "train valid"),
        ("images/{}/a", "labels/{}/a", "train val"),
        ("obj_{}_data/a", "obj_{}_data/a", "train valid"),
        ("{}/a", "{}/a", "day night"),
        ("images/{}/a", "labels/{}/a", "day night"),
    ],
)
def test_formats_without_a_reader_are_refused_by_name(tmp_path, image, labels, folders, form, task):
    suffix, text = UNREAD[form]
    for folder in folders.split():
        picture(tmp_path / f"{image.format(folder)}.jpg")
        write(tmp_path / (labels.format(folder) + suffix), text)
    write(tmp_path / "data.yaml", "names: [cat]")
    with pytest.raises(InputError, match=f"{form}.*COCO or Pascal VOC"):
        read_index(tmp_path, DataOptions(task))


def test_other_files_of_labels_are_refused_but_captions_are_not(tmp_path):
    for name in ("day", "night"):
        write(picture(tmp_path / name / "img/a.jpg").with_suffix(".txt"), "2 cats on 1 mat")
    assert read_index(tmp_path).classes == ["day", "night"]
    write(tmp_path / "day/ann/a.jpg.json", '{"objects": []}')
    with pytest.raises(InputError, match=r"a\.jpg\.json holds labels in a format"):
        read_index(tmp_path)
    assert read_index(tmp_path, DataOptions("classify")).classes == ["day", "night"]


@pytest.mark.parametrize(("stated", "drawn_on"), [(2, 2), (0.5, 0.5), (2, 1), (0.5, 1)])
def test_boxes_are_scaled_where_the_image_was_resized_after_labelling(tmp_path, stated, drawn_on):
    boxes = [("cat", 2 * step, step // 2 * 2, 10 + 2 * step, 10 + step // 2 * 2) for step in range(10)]
    picture(tmp_path / "a.jpg")
    drawn = [(name, *(drawn_on * at for at in corners)) for name, *corners in boxes]
    write_voc(tmp_path / "a.xml", drawn, shape=(20 * stated, 30 * stated))
    assert contents(tmp_path) == {("a.jpg", None): boxes}


@pytest.mark.parametrize(
    ("bbox", "cause"), [([8, 4, 26, 15], "seem to be left, top, right and bottom"), ([20, 8, 18, 8], "far beyond")]
)
def test_many_boxes_in_another_form_are_refused(tmp_path, bbox, cause):
    picture(tmp_path / "a.jpg")
    content = coco({"a.jpg": [CAT] * 20}, {"cat": 1})
    content["annotations"] = [annotation | {"bbox": bbox} for annotation in content["annotations"]]
    with pytest.raises(InputError, match=cause):
        read_index(write(tmp_path / "boxes.json", json.dumps(content)).parent)


def test_frames_of_many_videos_find_their_own_images(tmp_path):
    boxes = {f"video {number}/0001.jpg": [("cat", number, 0, 9, 9)] for number in range(3)}
    for name in boxes:
        picture(tmp_path / "train_images" / name)
    write(tmp_path / "annotations/train.json", json.dumps(coco(boxes, {"cat": 1})))
    assert contents(tmp_path) == {(f"train_images/{name}", "train"): own for name, own in boxes.items()}


@pytest.mark.parametrize(
    ("stated", "edges"),
    [((1, 1, 30, 20), (0, 0, 30, 20)), ((0, 4, 9, 8), (0, 4, 9, 8)), ((2.5, 4, 9, 8), (2.5, 4, 9, 8))],
)
def test_voc_counts_pixels_from_1_unless_a_corner_shows_otherwise(tmp_path, stated, edges):
    write_voc(picture(tmp_path / "a.jpg").with_suffix(".xml"), [voc_object("cat", *stated)])
    assert contents(tmp_path) == {("a.jpg", None): [("cat", *edges)]}


@pytest.mark.parametrize(
    ("fields", "corners"),
    [
        ({"attributes": {"rotation": 90.0}}, (13, 4, 17, 16)),
        ({"attributes": {"rotation": "180", "occluded": True}}, (9, 8, 21, 12)),
        ({"angle": "front"}, (9, 8, 21, 12)),
        ({"rotation": 315}, (15 - 32**0.5, 10 - 32**0.5, 15 + 32**0.5, 10 + 32**0.5)),
        ({"bbox": [9, 8, 21, 12], "bbox_mode": 0, "angle": 0}, (9, 8, 21, 12)),
    ],
)
def test_a_rotated_box_becomes_the_upright_one_around_it(tmp_path, fields, corners):
    picture(tmp_path / "a.jpg")
    write(tmp_path / "boxes.json", coco_with(**{"bbox": [9, 8, 12, 4]} | fields))
    assert read_index(tmp_path).samples[0].boxes[0].corners == pytest.approx(corners)


def test_cvats_rotation_is_read_from_voc_too(tmp_path):
    turn = "<attributes><attribute><name>rotation</name><value>270.0</value></attribute></attributes>"
    write_voc(picture(tmp_path / "a.jpg").with_suffix(".xml"), [voc_object("cat", 8.5, 8, 21.5, 12, extra=turn)])
    assert contents(tmp_path) == {("a.jpg", None): [("cat", 13, 3.5, 17, 16.5)]}


@pytest.mark.parametrize("fields", [{"angle": 0.5}, {"attributes": {"theta": 1}}, {"bbox_mode": 4}, "<robndbox/>"])
def test_geometry_that_is_not_understood_is_refused(tmp_path, fields):
    picture(tmp_path / "a.jpg")
    if isinstance(fields, str):
        write_voc(tmp_path / "a.xml", [voc_object(*CAT, extra=fields)])
    else:
        write(tmp_path / "boxes.json", coco_with(**fields))
    with pytest.raises(InputError, match=r"are read|is read"):
        read_index(tmp_path)


def test_an_ignored_class_loses_its_boxes(tmp_path):
    index = read_index(make_boxes(tmp_path, {"train": 2}), DataOptions(ignore=("Red",)))
    assert (index.classes, [len(sample.boxes) for sample in index.samples]) == (["blue"], [1, 1])
