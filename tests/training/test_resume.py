"""A run that is stopped, in any way, goes on to the weights of one that was not."""

import csv
import json
import math
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from pictures import QUICK, make_classes, same_weights, weights
from safetensors import SafetensorError
from scenes import scene, write

import trickbag
from trickbag import InputError, TrainingDiverged
from trickbag.data import dataset, readers
from trickbag.interrupts import Terminated
from trickbag.planning import measurements
from trickbag.runs import config
from trickbag.runs.claim import holding
from trickbag.tasks.classification.task import Classification
from trickbag.training.checkpoint import read_checkpoint

LONG = QUICK | {"epochs": 4, "mixup": 0.4, "dropout": 0.2, "ema": True}
EVERY_STEP = 1e-9


@contextmanager
def at_step(number, act):
    batch = Classification.batch

    def watched(self, step, *rest):
        made = batch(self, step, *rest)
        return (act(made) if step == number else None) or made

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Classification, "batch", watched)
        yield


@contextmanager
def stopped_in(step):
    with at_step(step, lambda _: signal.raise_signal(signal.SIGTERM)), pytest.raises(Terminated):
        yield


def history(run):
    with (run.path / "history.csv").open() as file:
        return [row | {"seconds": None} for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def unbroken(shapes, tmp_path_factory):
    return trickbag.train(shapes, out=tmp_path_factory.mktemp("unbroken"), **LONG)


@pytest.fixture
def own_data(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "data")


@pytest.fixture
def unfinished(own_data, tmp_path):
    with stopped_in(8):
        trickbag.train(own_data, out=tmp_path / "run", **LONG)
    return tmp_path / "run"


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "muon", "validate_every": 1, "stochastic_depth": 0.2, "start_size": 0.5},
        {"optimizer": "adamw", "precision": "float16", "accumulate": 2},
        {"optimizer": "lars", "reparam": "repvgg"},
        {"optimizer": "nesterov", "model": "test_resnet", "weights": True},
        {"model": "test_resnet", "weights": True, "size": 32, "freeze": 3, "fit_head": True, "mixup": 0},
    ],
    ids=["muon", "float16", "branches", "pretrained", "cached features"],
)
def test_a_run_stopped_twice_has_the_weights_and_history_of_an_unbroken_one(shapes, foreign_weights, tmp_path, options):
    options = LONG | options | ({"weights": foreign_weights, "pretrained": None} if "weights" in options else {})
    whole = trickbag.train(shapes, out=tmp_path / "whole", **options)
    with stopped_in(11):  # The end of the second epoch.
        trickbag.train(shapes, out=tmp_path / "run", **options)
    with stopped_in(14):
        trickbag.train(shapes, out=tmp_path / "run", **options)
    run = trickbag.resume(tmp_path / "run")
    assert (run.metrics["resumed_from_step"], run.metrics["steps"]) == (15, 24)
    assert same_weights(run, whole)
    assert (history(run), run.recipe) == (history(whole), whole.recipe)
    assert {path.name for path in run.path.iterdir()} == {path.name for path in whole.path.iterdir()}


def test_the_shell_says_how_to_go_on_and_resumes_from_any_folder(shell, trained, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(trained.path.parent)
    options = ["--model", "./run", "--teacher", "run", "--epochs", 2, "--batch-size", 8, "--out", tmp_path / "run"]
    with at_step(3, lambda _: signal.raise_signal(signal.SIGTERM)):
        status, _, notes = shell("train", shapes, *options)
    assert (status, f"trickbag resume {tmp_path / 'run'}" in notes) == (143, True)
    assert "trickbag resume" in shell("predict", tmp_path / "run", shapes)[2]
    monkeypatch.chdir(tmp_path)
    assert json.loads(shell("resume", "run", "--json")[1])["resumed_from_step"] == 4
    assert json.loads(shell("resume", "run", "--json")[1])["resumed_from_step"] == 12
    assert shell("resume", "nothing")[0] == 2


@pytest.mark.parametrize(("method", "resumed_from"), [("notes", 0), ("score", 24), ("write_report", 24)])
def test_ctrl_c_before_or_after_the_steps_loses_nothing(shapes, unbroken, tmp_path, monkeypatch, method, resumed_from):
    def ctrl_c(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Classification, method, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        trickbag.train(shapes, out=tmp_path, **LONG)
    monkeypatch.undo()
    run = trickbag.resume(tmp_path)
    assert (run.metrics["resumed_from_step"], history(run)) == (resumed_from, history(unbroken))
    assert same_weights(run, unbroken)


def test_other_settings_are_named_and_refused(unfinished, own_data, shapes):
    with pytest.raises(InputError, match=r"it has --mixup 0\.4, not --mixup 0\.1"):
        trickbag.train(own_data, out=unfinished, **LONG | {"mixup": 0.1})
    with pytest.raises(InputError, match="its data is"):
        trickbag.train(shapes, out=unfinished, **LONG)
    with pytest.raises(InputError, match="cannot change --lr"):
        trickbag.resume(unfinished, lr=0.5)
    recipe = (unfinished / "recipe.toml").read_text()
    (unfinished / "recipe.toml").write_text(recipe.replace("dropout = 0.2", "dropout = 0.3"))
    with pytest.raises(InputError, match=r"--dropout 0\.2, not --dropout 0\.3"):
        trickbag.resume(unfinished)
    (unfinished / "recipe.toml").write_text(recipe)
    assert trickbag.train(own_data, out=unfinished, recipe=unfinished).metrics["resumed_from_step"] == 9


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda data: (data / "train/red/3.png").unlink(), "missing or unreadable: train/red/3.png"),
        (lambda data: make_classes(data / "val", {"red": 7}, seed=8), "new: val/red/6.png"),
        (lambda data: make_classes(data / "train", {"blue": 1}, seed=8), "content, label or split: train/blue/0.png"),
    ],
)
def test_changed_data_is_named_and_the_run_survives(unfinished, own_data, shapes, unbroken, change, named):
    change(own_data)
    with pytest.raises(InputError, match=named):
        trickbag.resume(unfinished)
    assert same_weights(trickbag.resume(unfinished, data=shapes), unbroken)


def test_moved_data_is_asked_for_once(unfinished, own_data, unbroken):
    moved = own_data.rename(own_data.with_name("moved"))
    with pytest.raises(InputError, match="Say where it is with --data"):
        trickbag.resume(unfinished)
    with stopped_in(12):
        trickbag.resume(unfinished, data=moved)
    assert same_weights(trickbag.resume(unfinished), unbroken)


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:-99] + bytes([b[-99] ^ 1]) + b[-98:]])
def test_a_damaged_checkpoint_is_named_and_its_advice_works(unfinished, unbroken, damage):
    checkpoint = unfinished / "checkpoint.safetensors"
    checkpoint.write_bytes(damage(checkpoint.read_bytes()))
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is .*damaged.*delete it"):
        trickbag.resume(unfinished)
    checkpoint.unlink()
    assert same_weights(trickbag.resume(unfinished), unbroken)


def test_two_processes_cannot_write_one_folder(unfinished, own_data):
    with holding(unfinished):
        with pytest.raises(InputError, match="Another process"):
            trickbag.resume(unfinished)
        with pytest.raises(InputError, match="Another process"):
            trickbag.train(own_data, out=unfinished, **LONG)
    assert read_checkpoint(unfinished).facts["step"] == 9


def test_on_a_full_disk_training_goes_on_and_the_last_checkpoint_stays(shapes, unbroken, tmp_path, monkeypatch, capfd):
    def fill_up(_, path, __):
        path.with_name(".tmpAbC123").write_bytes(b"a start")
        raise SafetensorError("I/O error: No space left on device (os error 28)")

    disk_fills = at_step(5, lambda _: monkeypatch.setattr(config, "save_file", fill_up))
    with disk_fills, pytest.raises(InputError, match=r"No space left.*trickbag resume"):
        trickbag.train(shapes, out=tmp_path, checkpoint_every=EVERY_STEP, **LONG)
    monkeypatch.undo()
    assert capfd.readouterr().err.count("Could not write") == 1
    run = trickbag.resume(tmp_path)
    assert run.metrics["resumed_from_step"] == 5
    assert same_weights(run, unbroken)


def test_a_run_that_goes_bad_keeps_its_last_good_checkpoint(shapes, tmp_path, monkeypatch):
    loss = Classification.loss
    monkeypatch.setattr(Classification, "loss", lambda *a: loss(*a) * (math.nan if a[2] >= 7 else 1))
    with pytest.raises(TrainingDiverged):
        trickbag.train(shapes, out=tmp_path, checkpoint_every=EVERY_STEP, **LONG)
    assert read_checkpoint(tmp_path).facts["step"] == 7


def test_a_resumed_run_keeps_a_split_that_todays_rules_would_not_make(tmp_path, monkeypatch):
    copies = {f"{'ab'[n % 2]}/patient{n // 4}-{n}.{form}": scene(n) for n in range(16) for form in ("png", "jpg")}
    write(tmp_path / "data", copies)
    with monkeypatch.context() as earlier_rules:
        earlier_rules.setattr(dataset, "find_copies", lambda samples, *_: np.arange(len(samples)))
        earlier_rules.setattr(readers, "with_groups", lambda index, *_: index)
        unbroken = trickbag.train(tmp_path / "data", out=tmp_path / "unbroken", **LONG)
        with stopped_in(4):
            trickbag.train(tmp_path / "data", out=tmp_path / "run", **LONG)
    assert same_weights(trickbag.resume(tmp_path / "run"), unbroken)
    assert trickbag.train(tmp_path / "data", out=tmp_path / "new", **QUICK).split["val"] != unbroken.split["val"]


def test_a_checkpoint_that_falls_on_a_bad_batch_comes_as_soon_as_the_run_is_well(shapes, tmp_path, monkeypatch):
    loss, steps = Classification.loss, []

    def spoilt(task, batch, step, rows):
        steps.append(step)
        if step == 18:
            raise SystemError
        return loss(task, batch, step, rows) * (math.nan if step == 9 else 1)

    monkeypatch.setattr(time, "monotonic", lambda: len(steps))
    monkeypatch.setattr(Classification, "loss", spoilt)
    with pytest.raises(SystemError):
        trickbag.train(shapes, out=tmp_path, checkpoint_every=10, **LONG)
    assert read_checkpoint(tmp_path).facts["step"] == 13


@pytest.mark.parametrize(("starting_up", "steps_after"), [(5, 22), (20, 14), (500, 14)])
def test_a_slow_restart_leaves_a_timed_run_half_of_its_rest(shapes, tmp_path, monkeypatch, starting_up, steps_after):
    now, batch, prepare = [0.0], Classification.batch, Classification.prepare

    def costing(seconds, work):
        return lambda *arguments, **named: now.append(now[-1] + seconds) or work(*arguments, **named)

    monkeypatch.setattr(time, "monotonic", lambda: now[-1])
    monkeypatch.setattr(measurements, "_speed", lambda *_: 1e8)
    monkeypatch.setattr(Classification, "batch", costing(1, batch))
    with stopped_in(29):
        trickbag.train(shapes, out=tmp_path, **QUICK | {"time": "60s", "epochs": None})
    monkeypatch.setattr(Classification, "prepare", costing(starting_up, prepare))
    run = trickbag.resume(tmp_path)
    assert run.metrics["steps"] - 30 == pytest.approx(steps_after, abs=1)
    assert float(history(run)[-1]["lr"]) < 0.05 * run.recipe.lr


def on_a_gpu():
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    "run_out", [on_a_gpu, lambda: torch.empty(2**58), lambda: np.empty(2**58)], ids=["cuda", "cpu", "numpy"]
)
def test_too_little_memory_makes_the_steps_smaller_and_keeps_the_batch(train, monkeypatch, capfd, run_out):
    options = {"model": "test_convnext", "size": 32, "optimizer": "sgd", "lr": 0.1, "dropout": 0.2}
    roomy, loss, most = train(precision="float32", **options), Classification.loss, 2

    def cramped(self, batch, step, rows):
        if len(batch[0]) > most and step > 1 and rows.stop == 8:  # After other parts have added their gradients.
            run_out()
        return loss(self, batch, step, rows)

    monkeypatch.setattr(Classification, "loss", cramped)
    run = train(precision="float32", **options)
    assert (run.recipe.accumulate, run.recipe.batch_size) == (4, 8)
    assert "Going on with --accumulate 4" in capfd.readouterr().err
    torch.testing.assert_close(weights(run), weights(roomy), atol=1e-4, rtol=0)
    most = 1
    with pytest.raises(InputError, match="ran out of memory"):
        train(**options)


@pytest.mark.skipif(sys.platform != "linux", reason="It forks, to import PyTorch only once.")
def test_sigkill_at_random_moments(tmp_path):
    subprocess.run([sys.executable, Path(__file__).with_name("kills.py"), "4", tmp_path], check=True, timeout=300)
