from datetime import timedelta

import numpy as np
import pytest

from trickbag import InputError
from trickbag.recipe import Draft, Request, read_recipe

CLEAN = 'lr = 0.05\nlabel-smoothing = 0.1\nflip = false\nsize = "64x96"\noptimizer = "adamw"\n'


def read(tmp_path, content):
    path = tmp_path / "recipe.toml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_recipe(path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "# Mine\n\n" + CLEAN.replace("label-smoothing", "Label_Smoothing").replace("adamw", " AdamW"),
        CLEAN.replace("0.05", '"5e-2"').replace("false", '"No"').replace('"64x96"', "[64, 96]"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, content):
    expected = {"lr": 0.05, "label_smoothing": 0.1, "flip": False, "size": (64, 96), "optimizer": "adamw"}
    assert read(tmp_path, content) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lr = 0,05", "line 1"),
        ('lr = "0,05"', "--lr must be a number"),
        ("flip = False", "line 1"),
        ("epochs = true", "--epochs must be"),
        ("lr = nan", "--lr must be"),
        ("batch-size = 1.024", "whole number"),
        ('batch-size = "1.000"', "whole number"),
        ('seed = "1.000"', "whole number"),
        ("lable-smoothing = 0.1", "Did you mean label_smoothing"),
        ("batch-size = 8\nbatch_size = 16", "set twice"),
        ("[train]\nlr = 0.1", r"Remove the \[train\] line"),
        ("format-version = 2\nlr = 0.1", "Upgrade"),
        ("", "sets no option"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_doubtful_file_is_refused_by_name(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(tmp_path, content)
    assert "recipe.toml" in str(refusal.value)


def test_paths_in_a_file_are_relative_to_it(tmp_path):
    options = read(tmp_path, 'teacher = "big"\nmodel = "resnet18"')
    assert options == {"teacher": str(tmp_path / "big"), "model": "resnet18"}


def test_options_outrank_a_file_and_a_preset(tmp_path):
    read(tmp_path, CLEAN)
    assert Draft(Request.parse({"lr": "0.3"}, tmp_path / "recipe.toml")).lr == 0.3
    assert Draft(Request.parse({"epochs": 3}, "baseline")).epochs == 3


def test_a_runs_or_a_studys_folder_stands_for_its_recipe(tmp_path):
    (tmp_path / "best.toml").write_text("lr = 0.2")
    assert Draft(Request.parse({}, tmp_path)).lr == 0.2
    (tmp_path / "best.toml").rename(tmp_path / "recipe.toml")
    assert Draft(Request.parse({}, tmp_path)).lr == 0.2


def test_values_of_pythons_and_numpys_own_types_become_plain_ones(tmp_path):
    given = {"size": np.array([32, 48]), "seed": np.int32(3), "lr": np.float32(0.5), "flip": np.False_}
    options = Request.parse(given | {"time": timedelta(minutes=2), "teacher": tmp_path}).options
    plain = {"size": (32, 48), "seed": 3, "lr": 0.5, "flip": False, "time": 120.0, "teacher": str(tmp_path)}
    assert repr(options) == repr(plain)


def test_the_papers_presets_value_for_value():
    baseline = {
        "model": "resnet50a", "pretrained": False, "init": "xavier", "size": (224, 224), "crop_fraction": 224 / 256,
        "crop_area": 0.08, "flip": True, "color_jitter": 0.4, "pca_noise": 0.1, "optimizer": "nesterov",
        "momentum": 0.9, "weight_decay": 1e-4, "bias_decay": True, "epochs": 120, "batch_size": 256, "lr": 0.1,
        "schedule": "step", "warmup_epochs": 0, "zero_gamma": False, "label_smoothing": 0, "mixup": 0,
        "ema": False, "precision": "float32",
    }  # fmt: skip
    efficient = baseline | {
        "batch_size": 1024, "lr": 0.4, "warmup_epochs": 5, "zero_gamma": True, "bias_decay": False,
        "precision": "float16",
    }  # fmt: skip
    best = efficient | {
        "model": "resnet50d", "schedule": "cosine", "label_smoothing": 0.1, "mixup": 0.2, "epochs": 200,
        "temperature": 20,
    }  # fmt: skip
    for name, expected in {"baseline": baseline, "efficient": efficient, "bag-of-tricks": best}.items():
        assert {option: getattr(Draft(Request.parse({}, name)), option) for option in expected} == expected
