"""What the loop does with its options, and with a run that goes wrong."""

import csv
import math
from functools import partial

import pytest
import timm
import torch
from pictures import make_classes, same_weights, weights
from safetensors.torch import load_file

import trickbag
from trickbag import InputError, TrainingDiverged
from trickbag.recipe import PRESETS
from trickbag.tasks.classification.batches import LabelBatches
from trickbag.tasks.classification.teacher import Teacher
from trickbag.training.optimizers import make_optimizers


def history(run):
    with (run.path / "history.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture
def fine_tune(train, foreign_weights):
    return lambda **options: train(**{"model": "test_resnet", "weights": foreign_weights, "pretrained": None} | options)


def test_another_seed_gives_other_weights_and_the_callers_random_state_is_kept(train):
    state = torch.get_rng_state()
    assert not same_weights(train(seed=1), train(seed=2))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_saved_recipe_repeats_the_run(train, shapes, tmp_path):
    first = train(mixup=0.2, dropout=0.1, size="16x24", batch_size=None)
    again = trickbag.train(shapes, out=tmp_path / "again", recipe=first.path / "recipe.toml")
    assert same_weights(first, again)
    assert again.recipe == first.recipe


def test_an_option_overrides_what_depends_on_it_in_a_saved_recipe(train, shapes, tmp_path):
    recipe = train(crop_area=0.5).path / "recipe.toml"
    again = trickbag.train(shapes, out=tmp_path / "again", recipe=recipe, crop=False, flip=False).recipe
    assert (again.crop_area, again.alternate_flips, again.resize) == (None, False, "squash")


def test_validating_on_the_way_changes_nothing(train):
    watched = train(epochs=3, validate_every=1, ema=True)
    assert all(row["val_top1"] for row in history(watched))
    assert same_weights(watched, train(epochs=3, ema=True))


def test_accumulation_equals_the_whole_batch_without_batch_norm(train):
    options = {
        "model": "test_convnext",
        "size": 32,
        "optimizer": "sgd",
        "lr": 0.1,
        "precision": "float32",
        "mixup": 1,
    }
    torch.testing.assert_close(weights(train(accumulate=3, **options)), weights(train(**options)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("optimizer", ["sgd", "nesterov", "adamw", "muon", "lars"])
@pytest.mark.parametrize("bias_decay", [False, True])
def test_each_parameter_is_in_one_group_with_the_decay_of_its_rank(optimizer, bias_decay):
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(trickbag.create_model("test_resnet"))
    recipe = trickbag.Recipe(optimizer=optimizer, weight_decay=0.5, bias_decay=bias_decay)
    groups = [group for made in make_optimizers(model, recipe) for group in made.param_groups]
    found = sorted((id(parameter), group["weight_decay"]) for group in groups for parameter in group["params"])
    assert found == sorted((id(p), 0.5 if p.ndim > 1 or bias_decay else 0) for p in model.parameters())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": "test_convnext", "size": 32, "zero_gamma": True}, "no residual block"),
        ({"model": "inception_v3", "size": 75, "stochastic_depth": 0.1}, "no branches"),
        ({"model": "test_vit", "size": 32, "reparam": "acnet"}, "--reparam acnet cannot apply"),
        ({"model": "test_vit", "size": 32, "start_size": 0.5}, "smaller sizes"),
        ({"model": "inception_v3"}, "cannot take images of 16x16"),
        ({"model": "vit_tiny_patch16_224", "size": 40}, "multiple of 16"),
        ({"temperature": 2}, "no --teacher"),
        ({"shake_level": "batch"}, "not a Shake-Shake"),
        ({"freeze": 1}, "not pretrained"),
        ({"pretrained": True}, "no pretrained weights"),
        ({"crop": False, "crop_area": 0.5}, "crops are off"),
        ({"flip": False, "alternate_flips": True}, "flips are off"),
        ({"resize": "pad", "crop_fraction": 0.9}, "whole image"),
        ({"val_fraction": 0.3}, "own validation split"),
        ({"weight_decay": 0, "bias_decay": True}, "decay is 0"),
        ({"accumulate": 5}, "too few images"),
        ({"cache_features": True}, "no stage is frozen"),
        ({"epochs": 0.01}, "not one step"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(train, tmp_path, options, reason):
    with pytest.raises(InputError, match=reason):
        train(**options)
    assert not (tmp_path / "runs").exists()


def test_a_presets_value_that_cannot_apply_is_dropped_with_a_note(train, capfd):
    recipe = train(recipe="bag-of-tricks", model="test_convnext", size=32, epochs=2, batch_size=None).recipe
    notes = capfd.readouterr().err
    assert "Left out the recipe's --zero-gamma" in notes
    assert "--batch-size 48 in place of 1024" in notes
    assert (recipe.zero_gamma, recipe.warmup_epochs, recipe.pretrained) == (False, 0.5, False)
    assert recipe.lr == pytest.approx(0.1 * 48 / 256)


def test_an_explicit_rate_is_the_peak_and_a_long_warmup_shrinks(train):
    run = train(recipe="efficient", lr=0.03, epochs=2, warmup_epochs=5, schedule="constant")
    assert [float(row["lr"]) for row in history(run)] == [0.03, 0.03]
    assert run.recipe.warmup_epochs == 0.5


@pytest.mark.parametrize("wanted", [True, False])
@pytest.mark.parametrize("norm", [torch.nn.BatchNorm2d, partial(timm.layers.GroupNorm, num_groups=4)])
def test_zero_gamma_overrides_timms_own_default(train, monkeypatch, wanted, norm):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, norm_layer=norm))
    gamma = weights(train(model="test_resnet", zero_gamma=wanted, lr=1e-9))["layer1.0.bn2.weight"]
    assert gamma.tolist() == pytest.approx([0 if wanted else 1] * 32, abs=1e-6)


def test_no_stochastic_depth_overrides_timms_own_default(train, monkeypatch):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, drop_path_rate=0.1))
    assert not any(getattr(module, "drop_prob", 0) for module in train(model="test_resnet").model.modules())


def test_a_recipe_from_unsplit_data_serves_split_data(train, shapes):
    assert train(recipe=train(shapes / "train").path).recipe.val_fraction is None


def test_initialisation_never_touches_loaded_weights(fine_tune, foreign_weights):
    with pytest.raises(InputError, match="would erase"):
        fine_tune(zero_gamma=True)
    found, loaded = weights(fine_tune(recipe="efficient", lr=1e-12)), load_file(foreign_weights)
    for key in ("layer1.0.bn2.weight", "layer1.0.conv1.weight"):
        torch.testing.assert_close(found[key], loaded[key])


def test_frozen_stages_keep_their_weights_and_statistics(fine_tune, foreign_weights):
    found, loaded = (
        weights(fine_tune(freeze=3, crop=True, epochs=2, validate_every=1)),
        load_file(foreign_weights),
    )
    moved = {key.split(".")[0] for key in found if not torch.equal(found[key], loaded[key])}
    assert moved == {"layer3", "layer4", "fc"}


@pytest.mark.parametrize("options", [{"optimizer": "muon"}, {"optimizer": "sgd"}, {"precision": "float16"}])
def test_one_inf_in_one_batch_costs_only_that_step(train, monkeypatch, options):
    augmented = LabelBatches.augmented

    def spoiled(self, step, *rest):
        images, targets = augmented(self, step, *rest)
        images[0, 0, 0, 0] = math.inf if step == 2 else 0
        return images, targets

    monkeypatch.setattr(LabelBatches, "augmented", spoiled)
    run = train(ema=True, epochs=2, **options)
    assert all(tensor.isfinite().all() for tensor in weights(run).values())
    assert [row["skipped_steps"] for row in history(run)] == ["1", "0"]


@pytest.mark.parametrize(("lr", "epochs"), [(1e30, 1), (1e3, 1), (1e6, 1000)])
def test_a_diverged_run_stops_and_saves_nothing(train, tmp_path, lr, epochs):
    with pytest.raises(TrainingDiverged, match="--lr"):
        train(optimizer="sgd", lr=lr, epochs=epochs, warmup_epochs=0)
    assert not (tmp_path / "runs").exists()


def test_the_history_shows_no_training_accuracy_under_mixup(train):
    assert [name for name in history(train(mixup=1))[0] if "top1" in name or "accuracy" in name] == ["val_top1"]


def test_the_teacher_gets_the_students_mixed_crop_in_its_own_preprocessing(train, tmp_path, monkeypatch, capfd):
    # More classes than the student's, another size, and a mean and deviation of 0.5.
    wider = make_classes(tmp_path / "wider", {"aqua": 5, "blue": 5, "green": 5, "red": 5}, seed=9)
    teacher = train(wider, model="test_resnet", size=32)
    crops, answers = [], []
    augmented, ask = LabelBatches.augmented, Teacher.__call__
    monkeypatch.setattr(LabelBatches, "augmented", lambda *a: crops.append(augmented(*a)) or crops[-1])
    monkeypatch.setattr(Teacher, "__call__", lambda *a: answers.append(ask(*a)) or answers[-1])
    capfd.readouterr()
    student = train(teacher=teacher.path, mixup=1, precision="float32")

    enlarged = torch.nn.functional.interpolate(crops[5][0], (32, 32), mode="bilinear")
    expected = teacher.model.eval()((enlarged - 0.5) / 0.5)[:, 1:]
    torch.testing.assert_close(answers[5], expected, atol=1e-4, rtol=0)
    assert f"The teacher scores {student.metrics['teacher_top1']:.2f}%" in capfd.readouterr().err


def test_a_teacher_that_lacks_a_class_is_refused(train, trained, tmp_path):
    with pytest.raises(InputError, match="does not know the class yellow"):
        train(make_classes(tmp_path / "data", {"red": 4, "yellow": 4}), teacher=trained.path)


@pytest.mark.parametrize("preset", PRESETS)
def test_each_named_recipe_learns(train, preset):
    crop = {} if preset in ("auto", "shake-shake") else {"crop_area": 0.5}
    losses = [float(row["loss"]) for row in history(train(recipe=preset, epochs=4, **crop))]
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(("model", "size"), [("inception_v3", 75), ("mobilenetv1_100", 32), ("test_vit", 32)])
def test_other_families_take_every_trick_that_applies(train, trained, tmp_path, model, size):
    data = make_classes(tmp_path / "data", {"blue": 3, "red": 3})
    options = {"teacher": trained.path, "dropout": 0.2, "cutmix": 1, "ema": True, "lr": 1e-3}
    run = train(data, recipe="bag-of-tricks", model=model, size=size, epochs=2, **options)
    assert (run.recipe.mixup, run.recipe.temperature, run.recipe.label_smoothing) == (0.2, 20, 0.1)
    assert all(math.isfinite(float(row["loss"])) for row in history(run))


def test_a_short_run_from_a_trained_one_is_gentle_and_never_ends_worse(train, trained, capfd):
    further = {"model": trained.path, "pretrained": None}
    assert train(epochs=1, **further).recipe.lr == pytest.approx(train(epochs=10, **further).recipe.lr / 10, rel=0.1)
    wrecked = train(epochs=0.5, lr=0.3, **further)
    assert "Keeping the starting weights" in capfd.readouterr().err
    assert same_weights(wrecked, trained)
    assert wrecked.metrics["top1"] == trained.metrics["top1"]
