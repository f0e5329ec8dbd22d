import gc

import pytest
import torch
from pictures import make_classes

import trickbag
from trickbag import InputError


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(trained, was_enabled):
    gc.enable() if was_enabled else gc.disable()
    try:
        trickbag.load(trained.path)
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()


def test_predict_keeps_all_probabilities_only_if_they_are_wanted(trained, shapes, shell, monkeypatch):
    whole = trickbag.predict(trained, shapes / "val")
    assert all(row.pop("probabilities") for row in whole)
    assert trickbag.predict(trained, shapes / "val", probabilities=False) == whole
    monkeypatch.setattr("trickbag.cli.summaries.summarize", lambda _, rows, *__: " ".join(rows[0]))
    assert shell("predict", trained.path, shapes / "val")[1] == "path label probability\n"


def test_predict_takes_a_folder_or_an_open_model(trained, shapes):
    image = shapes / "val/red/0.png"
    labels = [trickbag.predict(model, image)[0]["label"] for model in (trained, trained.path, str(trained.path))]
    assert labels == ["red"] * 3


def test_a_device_is_not_ignored_for_an_open_model(trained, shapes):
    with pytest.raises(InputError, match="no cuda:99 device"):
        trickbag.evaluate(trained, shapes, device="cuda:99")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": torch.utils.data.TensorDataset()}, "folder of images or a CSV file, not a TensorDataset"),
        ({"data": None}, "not a NoneType"),
        ({"recipe": {"lr": 0.1}}, "TOML recipe or a run, not a dict"),
        ({"out": ""}, "The path is empty"),
        ({"learning_rate": 0.1}, r"Did you mean lr\?"),
        (
            {"model": torch.nn.Sequential(*[torch.nn.ReLU()] * 99)},
            r"(?s)^--model must be a name or a path, not .{,40}$",
        ),
    ],
)
def test_an_argument_of_the_wrong_kind_is_explained(shapes, arguments, message):
    with pytest.raises(InputError, match=message):
        trickbag.train(**{"data": shapes} | arguments)


def test_a_mistyped_function_gets_a_suggestion():
    with pytest.raises(AttributeError, match="Did you mean evaluate"):
        trickbag.eval  # noqa: B018


def test_a_run_stands_for_its_folder(trained, train):
    assert trickbag.resume(trained).metrics["top1"] == trained.metrics["top1"]
    student = train(model=trained, pretrained=None, teacher=trained)
    assert student.recipe.model == student.recipe.teacher == str(trained.path)
    assert train(recipe=student, model=None, pretrained=None).recipe == student.recipe


def test_check_can_be_told_the_task(shapes):
    with pytest.raises(InputError, match="has no boxes"):
        trickbag.check(shapes, task="detect")


def test_eval_adds_its_ignored_classes_to_the_models(train, tmp_path):
    for seed, split in enumerate(("train", "val")):
        make_classes(tmp_path / "data" / split, dict.fromkeys(("red", "green", "blue", "yellow"), 4), seed)
    run = train(tmp_path / "data", ignore="yellow")
    assert [trickbag.evaluate(run, tmp_path / "data", ignore=more)["images"] for more in (None, "red")] == [12, 8]
