"""--time, on a clock that only work moves, so that nothing here depends on the machine's speed."""

import csv
import signal
import time
from dataclasses import replace

import pytest
import torch
from pictures import QUICK, same_weights

import trickbag
from trickbag import InputError, Recipe
from trickbag.data import preprocess
from trickbag.deadline import Deadline
from trickbag.inference.run import Run
from trickbag.planning import measurements
from trickbag.recipe import Request
from trickbag.tasks.classification.task import Classification
from trickbag.training.pace import TimedPace, fixed_pace


class Clock:
    now = 0.0

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(measurements, "_speed", lambda *_: 1e8)

    def charge(self, owner, name, seconds):
        work = getattr(owner, name)

        def slow(*arguments, **keywords):
            self.now += seconds(*arguments)
            return work(*arguments, **keywords)

        self.monkeypatch.setattr(owner, name, slow)


def ending_at(seconds):
    return Deadline(0, seconds - Deadline(0, 0).end)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock(monkeypatch)
    clock.charge(Run, "forward", lambda _, views: 0.05 * len(views))
    return clock


@pytest.mark.parametrize(("text", "seconds"), [("45s", 45), ("10m", 600), ("1.5 min", 90), ("1H30m", 5400), (7, 7)])
def test_durations(text, seconds):
    assert Request.parse({"time": text}).time == seconds


@pytest.mark.parametrize("options", [{"time": "10"}, {"time": "0s"}, {"time": "-5m"}, {"time": "1m", "epochs": 2}])
def test_a_bare_number_or_two_lengths_are_refused(options):
    with pytest.raises(InputError, match="--time"):
        Request.parse(options)


@pytest.mark.parametrize("slowdown", [1, 4])
def test_the_whole_run_fits_with_its_schedule_complete_and_replays(train, clock, shapes, tmp_path, slowdown):
    clock.charge(Classification, "batch", lambda *_: slowdown if clock.now > 30 else 1)
    run = train(time="60s", epochs=None, start_size=0.5)
    assert 52 <= run.metrics["seconds"] <= 60
    with (run.path / "history.csv").open() as file:
        assert float(list(csv.DictReader(file))[-1]["lr"]) < 0.01 * run.recipe.lr
    assert (run.recipe.time, sum(run.recipe.pace)) == (None, run.metrics["steps"])
    assert same_weights(run, trickbag.train(shapes, out=tmp_path / "again", recipe=run.path / "recipe.toml"))
    assert trickbag.train(shapes, out=tmp_path / "short", recipe=run.path, epochs=1).metrics["steps"] == 6


def test_a_long_budget_ends_early_and_says_so(train, clock, trained, capfd):
    run = train(time="2h", epochs=None, model=trained.path, pretrained=None, batch_size=48)
    assert run.metrics["steps"] == 30
    assert "Ending early" in capfd.readouterr().err


def test_a_budget_without_room_to_train_is_refused(train, clock):
    with pytest.raises(InputError, match="--time 4s is too short"):
        train(time="4s", epochs=None)


def test_a_budget_too_short_to_decode_is_refused_long_before_it_ends(train, clock, monkeypatch, tmp_path):
    monkeypatch.setenv("TRICKBAG_CACHE", str(tmp_path / "cold"))
    clock.charge(preprocess, "decode", lambda *_: 1)
    with pytest.raises(InputError, match="too short for this data: caching training images"):
        train(time="50s", epochs=None)
    assert not list((tmp_path / "cold").rglob("pixels"))


def test_a_slow_first_step_skips_nothing(clock):
    pace = TimedPace(Recipe(), ending_at(10), max_steps=10**6)
    for step, _ in enumerate(pace):
        clock.now += 0.02 if step else 5.1
    assert min(pace.counts) >= 2
    assert not pace.was_cut_short


def test_a_machine_that_stays_slow_gets_more_time_for_scoring(clock):
    ends = {}
    for name, is_slow in (("a moment", lambda: 20 < clock.now < 25), ("for good", lambda: clock.now > 50)):
        clock.now = 0
        for _ in TimedPace(Recipe(), replace(ending_at(100), reserved=20), max_steps=10**6):
            clock.now += 0.15 if is_slow() else 0.1
        ends[name] = clock.now
    assert ends == pytest.approx({"a moment": 80, "for good": 70}, abs=0.2)


def test_each_size_gets_about_as_many_steps(clock):
    recipe = replace(Recipe(), size=(64, 64), start_size=0.5)
    pace, spans = TimedPace(recipe, ending_at(600), max_steps=10**6), []
    for span in pace:
        spans.append(span)
        clock.now += (trickbag.tricks.progressive_size(span[0], (64, 64), 0.5)[0] / 64) ** 2
    by_size = [sum(pace.counts[start : start + 20]) for start in range(0, 100, 20)]
    assert by_size == pytest.approx([600 / (0.25 + 0.390625 + 0.5625 + 0.765625 + 1)] * 5, abs=3)
    assert list(fixed_pace(pace.as_run(1000), 1000)) == spans


def test_without_a_compiler_training_goes_on_with_one_line(train, monkeypatch, capfd):
    def no_compiler(*_):
        raise RuntimeError("no C++ compiler")

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda network, **_: compile_(network, backend=no_compiler))
    run = train(compile=True, epochs=3)
    assert capfd.readouterr().err.count("Compiling failed") == 1
    assert same_weights(run, train(epochs=3))


@pytest.mark.parametrize("failure", [KeyboardInterrupt, InputError], ids=["SIGTERM", "a file is gone"])
def test_a_resumed_run_uses_what_is_left_of_its_budget_and_replays(shapes, clock, tmp_path, failure):
    def second(_, step, *__):
        if step == 30 and clock.now < 1000:
            if failure is InputError:
                raise InputError("It cannot be read.")
            signal.raise_signal(signal.SIGTERM)
        return 1

    clock.charge(Classification, "batch", second)
    with pytest.raises(failure):
        trickbag.train(shapes, out=tmp_path / "run", **QUICK | {"time": "60s", "epochs": None})
    spent, clock.now = clock.now, 1000.0
    run = trickbag.resume(tmp_path / "run")
    assert 52 <= run.metrics["seconds"] == pytest.approx(spent + clock.now - 1000, abs=0.1)
    assert (run.metrics["seconds"] <= 60, any(run.recipe.pace[-3:])) == (True, True)
    assert same_weights(run, trickbag.train(shapes, out=tmp_path / "again", recipe=run.path))
