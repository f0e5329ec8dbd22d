"""Choice by evidence, with tiny untrained stand-ins for the downloaded networks."""

import signal
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import timm
import torch
from pictures import make_classes, same_weights
from safetensors.torch import save_file
from timm.models.vision_transformer import VisionTransformer

import trickbag
from trickbag import InputError
from trickbag.models import dinov2, factory
from trickbag.planning import measurements, network
from trickbag.tasks.classification import batches, scoring, search
from trickbag.tasks.classification.candidates import NETWORKS
from trickbag.tasks.classification.passes import class_by_class
from trickbag.tasks.classification.task import Classification

SMALL_CNN = "test_convnext.r160_in1k"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    torch.manual_seed(0)
    transformer = VisionTransformer(518, 14, embed_dim=64, num_heads=1, init_values=0.5, num_classes=0)
    save_file(transformer.state_dict(), folder / "vit_small_patch14_dinov2.lvd142m.safetensors")
    save_file(timm.create_model(SMALL_CNN).state_dict(), folder / f"{SMALL_CNN}.safetensors")
    return folder


@pytest.fixture(autouse=True)
def downloaded(published, monkeypatch):
    """The names of the weights that are at hand. There is no connection."""
    names = {file.stem for file in published.iterdir()}

    def offline(*_, **__):
        raise ConnectionError

    def file_of(repository):
        return f"{published / name}.safetensors" if (name := repository.removeprefix("timm/")) in names else None

    known = factory.traits("dinov2_small")
    monkeypatch.setitem(factory._OURS, "dinov2_small", (partial(dinov2.Dinov2, 64), known))
    monkeypatch.setattr(factory, "_downloaded", file_of)
    monkeypatch.setattr(factory, "get_hf_file_metadata", offline)
    monkeypatch.setattr(search, "NETWORKS", (NETWORKS[0], replace(NETWORKS[2], name=SMALL_CNN)))
    monkeypatch.setattr(search, "_PASSES_TO_LOAD", 0)
    return names


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def train(shapes, tmp_path):
    numbers = iter(range(100))

    def run(data=shapes, **options):
        options = {"size": 64, "epochs": 2, "device": "cpu"} | options
        return trickbag.train(data, out=tmp_path / str(next(numbers)), **options)

    return run


def replayed(run, data):
    return trickbag.train(data, out=f"{run.path}-again", recipe=run.path / "recipe.toml")


def blind(name, monkeypatch):
    """That network's first layer sees nothing."""

    def create(wanted, *arguments, **keywords):
        model = factory.create_model(wanted, *arguments, **keywords)
        if wanted == name:
            torch.nn.init.zeros_(next(weight for weight in model.parameters() if weight.ndim == 4))
        return model

    monkeypatch.setattr(search, "create_model", create)
    monkeypatch.setattr(network, "create_model", create)


@pytest.mark.parametrize(("loser", "winner"), [("dinov2_small", SMALL_CNN), (SMALL_CNN, "dinov2_small")])
def test_the_network_that_tells_the_classes_apart_wins_and_the_run_says_so(train, monkeypatch, capfd, loser, winner):
    blind(loser, monkeypatch)
    run, notes = train(), capfd.readouterr().err
    assert (run.recipe.model, run.metrics["top1"]) == (winner, 100)
    assert f"* {winner.partition('.')[0]} at 64 px" in notes
    assert f"    {loser.partition('.')[0]} at 64 px" in notes


def test_offline_the_downloaded_networks_compete(train, downloaded, capfd):
    downloaded.remove("vit_small_patch14_dinov2.lvd142m")
    assert train().recipe.model == SMALL_CNN
    assert "dinov2_small: its weights could not be downloaded" in capfd.readouterr().err
    downloaded.clear()
    with pytest.raises(InputError, match=r"Could not download.*--no-pretrained"):
        train()


@pytest.mark.parametrize("options", [{"freeze": 2}, {"lr": 1e-3}, {"reparam": "acnet"}, {"size": 100}])
def test_an_option_that_is_meant_for_a_cnn_gets_the_usual_one(train, options):
    with pytest.raises(InputError, match="pretrained weights of convnext_tiny"):
        train(**options)


def test_the_scored_images_choose_nothing(train, tmp_path):
    runs = []
    for seed, count in enumerate((2, 9)):
        make_classes(tmp_path / f"data{seed}" / "train", {"blue": 6, "red": 6})
        make_classes(tmp_path / f"data{seed}" / "val", {"blue": count, "red": 1}, seed=seed + 1)
        runs.append(train(tmp_path / f"data{seed}", size=None))
    assert same_weights(*runs)


@pytest.mark.parametrize("options", [{}, {"precision": "float32"}, {"flip": True}, {"mixup": 0.2}, {"size": "32x64"}])
def test_a_chosen_run_replays_without_its_trials(train, shapes, two_threads, capfd, options):
    run = train(**options)
    assert "Tried on 48 training images" in capfd.readouterr().err
    assert same_weights(run, replayed(run, shapes))
    assert "Tried" not in capfd.readouterr().err


def test_the_winners_trial_is_not_computed_again(train, tmp_path, downloaded, monkeypatch):
    downloaded.remove(SMALL_CNN)
    make_classes(tmp_path / "data", {"blue": 125, "red": 125})
    read, plain = [], batches.LabelBatches.plain
    monkeypatch.setattr(batches.LabelBatches, "plain", lambda *a: read.append(len(a[1])) or plain(*a))
    monkeypatch.setattr(search._Search, "_best", lambda _, tried: tried[0])
    run = train(tmp_path / "data")
    assert sum(read) == 200 + read[0]  # The first batch shows that the features are the same.
    assert same_weights(run, replayed(run, tmp_path / "data"))


def test_two_threads_take_the_same_step_as_one(train):
    options = {"model": "dinov2_small", "depth": 3, "freeze": 1, "precision": "float32", "optimizer": "sgd"}
    alone = train(**options)
    torch.set_num_threads(2)
    try:
        shared = train(**options)
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(shared.model.state_dict(), alone.model.state_dict(), atol=1e-4, rtol=1e-3)


def test_it_resumes_exactly(train, tmp_path, two_threads, monkeypatch):
    batch = Classification.batch

    def interrupting(task, step, *arguments):
        if step == 3:
            signal.raise_signal(signal.SIGTERM)
        return batch(task, step, *arguments)

    monkeypatch.setattr(Classification, "batch", interrupting)
    with pytest.raises(KeyboardInterrupt):
        train()
    monkeypatch.setattr(Classification, "batch", batch)
    resumed = trickbag.resume(tmp_path / "0")
    assert resumed.metrics["resumed_from_step"] == 4
    assert same_weights(resumed, train())


def test_it_exports_teaches_and_trains_further(train, shapes):
    run = train()
    assert trickbag.export(run)["agreement"] == 100
    assert train(model="sprint16", pretrained=False, size=16, teacher=run).metrics["teacher_top1"] == 100
    further = train(model=run, size=96, epochs=1)
    assert (further.recipe.depth, further.metrics["top1"]) == (run.recipe.depth, 100)
    other = train(recipe=run.path, model="sprint16", pretrained=False)
    assert other.recipe.depth is None


@pytest.mark.parametrize("mixup", [0, 0.2], ids=["cached", "only for the head"])
def test_a_pass_that_runs_out_of_time_goes_on_with_what_it_has_and_replays(train, tmp_path, monkeypatch, capfd, mixup):
    data = make_classes(tmp_path / "data", {"blue": 400, "red": 100})
    now, cut = [0.0], batches.LabelBatches.cut
    monkeypatch.setattr(time, "monotonic", lambda: now[-1])
    monkeypatch.setattr(measurements, "_speed", lambda *_: 1e12)
    monkeypatch.setattr(batches.LabelBatches, "cut", lambda *a: now.append(now[-1] + 20) or cut(*a))
    options = {"model": "dinov2_small", "depth": 2, "freeze": 1, "crop": False, "flip": False, "mixup": mixup}
    run = train(data, time="60s", epochs=None, **options)
    assert 100 < run.recipe.cached_images < 300
    assert (f"Training on {run.recipe.cached_images} of the 400 images" in capfd.readouterr().err) == (not mixup)
    assert run.metrics["balanced_accuracy"] == 100
    assert same_weights(run, replayed(run, data))
    assert trickbag.train(data, out=tmp_path / "whole", recipe=run.path, epochs=1).recipe.cached_images is None


def test_quick_scoring_gives_the_labels_of_float32(train, tmp_path, monkeypatch):
    """The classes are alike, so that many calls are close, and the quick pass is made far noisier than it is."""
    for split, count, seed in (("train", 20, 0), ("val", 150, 1)):
        make_classes(tmp_path / "data" / split / "a", {"red": count}, seed)
        make_classes(tmp_path / "data" / split / "b", {"red": count}, seed + 2)
        for label in "ab":
            (tmp_path / "data" / split / label / "red").rename(tmp_path / "data" / split / f"{label}-red")
            (tmp_path / "data" / split / label).rmdir()
    exact, rng, repeated = scoring._logits, np.random.default_rng(0), []

    def logits(task, views):
        is_quick = torch.is_autocast_enabled("cpu")
        repeated.append(0 if is_quick else len(views))
        with torch.autocast("cpu", enabled=False):
            found = exact(task, views)
        return found + is_quick * rng.uniform(-0.1, 0.1, found.shape) * found.std()

    monkeypatch.setattr(scoring, "_logits", logits)
    run = train(tmp_path / "data", model="dinov2_small", depth=1, freeze=1, epochs=1, precision="bfloat16")
    rows = [line.split(",") for line in (run.path / "predictions.csv").read_text("utf-8-sig").splitlines()[1:]]
    assert [row[2] for row in rows] == [each["label"] for each in run.predict([tmp_path / "data" / r[0] for r in rows])]
    assert 16 <= sum(repeated) < 250


@pytest.mark.parametrize(("options", "message"), [({"depth": 7}, "has 6 stages"), ({"size": 72}, "cannot take")])
def test_a_depth_or_a_size_that_does_not_fit_is_refused(train, options, message):
    with pytest.raises(InputError, match=message):
        train(model="dinov2_small", **options)


def test_every_class_comes_early_in_the_first_pass():
    labels = np.repeat([0, 1, 2], [100, 7, 2])
    order = class_by_class(labels)
    assert sorted(order) == list(range(109))
    assert np.bincount(labels[order[:12]]).tolist() == [5, 5, 2]


def test_on_blank_features_a_head_favours_the_rare_class_by_its_logit_adjustment(train, tmp_path, monkeypatch):
    blind("dinov2_small", monkeypatch)
    data = tmp_path / "data"
    make_classes(data / "train", {"blue": 32, "red": 2})
    make_classes(data / "val", {"blue": 1, "red": 1}, seed=1)
    run = train(data, model="dinov2_small", depth=1, freeze=1, balance=1, lr=1e-12, precision="float32")
    blue, red = run.model(torch.zeros(1, 3, 64, 64))[0].tolist()
    assert red - blue == pytest.approx(0.3 * np.log(16) / 2, abs=0.02)
