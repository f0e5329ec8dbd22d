"""No picture and no person is both trained on and scored."""

import pytest
from PIL import ImageOps
from scenes import check, scene, write

from trickbag import InputError
from trickbag.data.dataset import prepare
from trickbag.data.index import DataOptions
from trickbag.data.preprocess import Preprocess
from trickbag.data.readers import read_index

COPIES = {
    "png": lambda image: image,
    "jpg": lambda image: image.resize((100, 75)),
    "webp": ImageOps.mirror,
    "bmp": lambda image: ImageOps.crop(image, 3).point(lambda level: level * 1.1),
}


def split(data, size=16, val_fraction=0.3, **options):
    """The numbers in the names of the training images, and of the validation images."""
    index = read_index(data, DataOptions(**options))
    prepared = prepare(index, Preprocess((size, size)), 1, val_fraction)
    return [
        [int(index.relative(s).rpartition("#")[2].partition(".")[0]) for s in part.samples]
        for part in (prepared.train, prepared.val)
    ]


def test_near_copies_stay_on_one_side_at_any_size(tmp_path):
    write(tmp_path, {f"{'ab'[n % 2]}/#{n}.{form}": copy(scene(n)) for n in range(20) for form, copy in COPIES.items()})
    train, val = split(tmp_path)
    assert (len(val), set(train) & set(val)) == (24, set())
    assert split(tmp_path, size=64) == [train, val]
    assert list(map(len, check(tmp_path)["duplicates"])) == [4] * 20


def test_near_copies_of_scored_images_are_not_trained_on(tmp_path):
    write(tmp_path, {f"train/{'ab'[n % 2]}/#{n}.jpg": scene(n) for n in range(6)})
    write(tmp_path, {"val/a/#0.png": scene(0).resize((90, 70)), "test/b/#1.png": ImageOps.mirror(scene(1))})
    train, val = split(tmp_path, val_fraction=None)
    assert (sorted(train), val) == ([2, 3, 4, 5], [0])


def test_a_small_defect_makes_another_picture_under_another_light_too(tmp_path):
    good = scene(0, (384, 384))
    bad = good.point(lambda level: level * 0.9)
    bad.paste("black", (200, 200, 212, 212))
    write(tmp_path, {"good/1.png": good, "good/2.png": good.point(lambda level: level * 0.9), "bad/1.png": bad})
    found = check(tmp_path)
    assert (len(found["near_duplicates"]), found["conflicts"]) == (1, [])


def listed(root, **columns):
    """48 images, of which each four in a row belong together. A column is a function of the image's number."""
    write(root, {f"#{n}.png": scene(n, (24, 24)) for n in range(48)})
    rows = [",".join([f"#{n}.png", "ab"[n // 4 % 2], *(str(cell(n)) for cell in columns.values())]) for n in range(48)]
    (root / "labels.csv").write_text("\n".join([",".join(["path", "label", *columns]), *rows]))
    return root / "labels.csv"


def straddling(train, val, size=4):
    assert val
    return {n // size for n in train} & {n // size for n in val}


OF_PATIENTS = ["Patient ID (anonymised)", "anon_patient", "Patient Ref", "patientid_anon", "Pat.-Nr.", "ID Patient"]


def as_typed(n):
    return ("P{}", "p-{:03}", "P {}", "\uff30{}.0")[n % 4].format(n // 4)


@pytest.mark.parametrize(
    "name", ["subject", "Patient No.", "StudyInstanceUID", "lesion_id", "MRN", "site", "tree_id", "kfold", *OF_PATIENTS]
)
def test_a_group_is_one_however_it_is_named_and_typed(tmp_path, name):
    assert not straddling(*split(listed(tmp_path, **{name: as_typed})))


def test_every_column_that_groups_images_counts(tmp_path):
    table = listed(
        tmp_path, patient=lambda n: n // 2, video_id=lambda n: f"{n // 4}-{(n + 1) % 4 // 2}", site=lambda n: n % 2
    )
    assert not straddling(*split(table))


def test_a_counter_within_each_patient_does_not_join_the_patients(tmp_path):
    index = read_index(listed(tmp_path, patient=lambda n: n // 4, visit_number=lambda n: n % 4))
    assert len({sample.group for sample in index.samples}) == 12


def test_a_table_beside_class_folders_gives_their_splits(tmp_path):
    write(tmp_path, {f"{'ab'[n % 2]}/#{n}.png": scene(n, (24, 24)) for n in range(8)})
    (tmp_path / "info.csv").write_text("file,split\n#0.png,val\n#3.png,val\n#4.png,train\n")
    train, val = split(tmp_path, val_fraction=None)
    assert (sorted(train), val) == ([1, 2, 4, 5, 6, 7], [0, 3])


def test_missing_values_form_no_group(tmp_path):
    index = read_index(listed(tmp_path, patient=lambda n: ("#N/A", "unknown", "", "nan")[n % 4]))
    assert {sample.group for sample in index.samples} == {None}


def test_the_user_may_name_the_column_or_set_all_aside(tmp_path):
    table = listed(tmp_path, Herde=lambda n: n // 4, subject=lambda n: "ab"[n // 4 % 2])
    with pytest.raises(InputError, match="--group-column none"):
        split(table)
    assert not straddling(*split(table, group_column=("herde",)))
    assert straddling(*split(table, group_column=("none",)))
    with pytest.raises(InputError, match="--group-column herd cannot apply"):
        split(table, group_column=("herd",))


@pytest.mark.parametrize("name", ["patient_{:02}/#{}.png", "Video{}-frame#{}.png", "any{}#{}.png"])
def test_class_folders_take_groups_from_names_or_from_a_table_beside_them(tmp_path, name):
    names = [name.format(n // 4, n) for n in range(48)]
    write(tmp_path, {f"{'ab'[n // 4 % 2]}/{names[n]}": scene(n, (24, 24)) for n in range(48)})
    if name.startswith("any"):
        (tmp_path / "info.csv").write_text(
            "image_id,case_id\n" + "".join(f"{names[n][:-4]},{n // 4}\n" for n in range(48))
        )
    assert not straddling(*split(tmp_path))


def test_a_given_split_loses_the_training_images_of_scored_groups(tmp_path):
    train, val = split(
        listed(tmp_path, patient=as_typed, split=lambda n: "val" if n in (0, 5) else "train"), val_fraction=None
    )
    assert (sorted(train), val) == (list(range(8, 48)), [0, 5])
    table = listed(tmp_path, patient=as_typed, split=lambda n: "train" if n % 4 else "val")
    with pytest.raises(InputError, match=r"Most training images share a group.*--group-column none"):
        split(table, val_fraction=None)
