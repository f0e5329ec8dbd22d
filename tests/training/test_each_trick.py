"""Every row of the table of tricks, through a whole run."""

from functools import partial

import pytest
import torch
from pictures import make_classes, same_weights, weights

from trickbag.recipe import OPTIONS, TRICKS
from trickbag.recipe.table import A_RUN

NOT_TRICKS = {
    "checkpoint_every",
    "weights",
    "pretrained",
    "size",
    "resize",
    "crop_fraction",
    "val_fraction",
    "epochs",
    "lr",
    "momentum",
}
NOT_TRICKS |= {"weight_decay", "seed", "temperature", "crop_area", "device", "validate_every", "time", "pace"}
NOT_TRICKS |= {"task", "backbone", "head_width", "head_lr", "output_stride"}  # See tests/tasks/dense.
NOT_TRICKS |= {"masks", "group_column", "ignore"}
NOT_TRICKS |= {"depth", "int8_features", "cached_images"}  # See tests/tasks/classification/test_search.py.
SMALLER = {1024: 8, 256: 4}  # LabelBatches that this data can fill.


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    root = tmp_path_factory.mktemp("uneven")
    make_classes(root / "train", {"blue": 5, "red": 3})
    make_classes(root / "val", {"blue": 1, "red": 1}, seed=1)
    return root


def test_every_option_is_a_trick_or_a_plain_setting():
    assert {trick.option for trick in TRICKS.values()} == OPTIONS.keys() - NOT_TRICKS


@pytest.mark.parametrize("name", TRICKS)
def test_a_trick_changes_the_weights_and_repeats_exactly(name, train, uneven, trained, foreign_weights, monkeypatch):
    trick = TRICKS[name]
    base = {"epochs": 3, "batch_size": 4, "optimizer": "adamw", "precision": "float32"} | trick.needs
    if base.get("pretrained"):
        base |= {"model": "test_resnet", "weights": foreign_weights, "size": 32, "optimizer": "sgd"}
    if trick.option == "model" or "model" in trick.needs:
        base |= {"epochs": 1, "size": 8, "zero_gamma": False, "ema": False, "optimizer": "sgd", "lr": 1e-4}

    if name == "compile":  # Tracing is tested; generating code for each kernel would take a minute.
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
        base |= {"epochs": 7, "optimizer": "sgd"}

    def run(value):
        value = trained.path if value == A_RUN else SMALLER.get(value, value)
        return train(uneven, **base | {trick.option: value})

    off, on, again = run(trick.off), run(trick.on), run(trick.on)
    assert same_weights(on, again)
    if trick.speed_only:
        assert (getattr(on.recipe, trick.option), getattr(off.recipe, trick.option)) == (trick.on, trick.off)
        torch.testing.assert_close(weights(on), weights(off), atol=1e-4, rtol=1e-3)
    else:
        assert not same_weights(on, off)
