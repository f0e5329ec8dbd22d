"""Whole studies, on tiny data."""

import csv
import gc
import json
import re
import signal
import time
import weakref
from pathlib import Path

import pytest
from pictures import QUICK, make_classes

import trickbag
from trickbag import InputError
from trickbag.ablation.design import Design
from trickbag.ablation.runner import Result, Runner
from trickbag.ablation.study import Study
from trickbag.planning import measurements
from trickbag.recipe import read_recipe
from trickbag.tasks.classification.task import Classification
from trickbag.training import fit, setup
from trickbag.training.setup import FeatureCache


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    for seed, (split, count) in enumerate({"train": 16, "val": 40, "test": 4}.items()):
        make_classes(root / split, dict.fromkeys(("blue", "green", "red"), count), seed=seed)
    return root


@pytest.fixture
def ablate(data, tmp_path):
    return lambda **options: trickbag.ablate(data, out=tmp_path / "study", **QUICK | {"seeds": 2} | options)


@pytest.fixture
def runs(monkeypatch):
    """The recipe of each run that is finished."""
    recipes, train = [], fit._take_steps
    monkeypatch.setattr(fit, "_take_steps", lambda trainer: train(trainer) or recipes.append(trainer.recipe))
    return recipes


def test_a_planted_effect_is_found_and_its_recipe_trains(shell, data, tmp_path, runs):
    quick = ["--model", "sprint16", "--size", 16, "--epochs", 4, "--batch-size", 8, "--optimizer", "sgd"]
    asked = ["--vary", "lr=1e30,0.03", "--tricks", "flip", "--seeds", 3, "--out", tmp_path / "study"]
    status, printed, notes = shell("ablate", data, *quick, *asked, "--json")
    study = json.loads(printed)
    flip, lr = study["effects"]
    assert (status, flip["name"], flip["verdict"]) == (0, "flip", "inconclusive")
    assert (lr["name"], lr["verdict"], lr["diverged"], lr["with"]) == ("lr", "helps", 3, "--lr 0.03")
    assert lr["low"] <= lr["delta"] == pytest.approx(lr["score_with"] - lr["score_without"])
    assert notes.index("Study: 15 runs of 4 epochs") < notes.index("seed 0")
    assert re.findall(r"Run (\d+) of 15\. ", notes) == [str(number) for number in range(1, 16)]
    assert [recipe.seed for recipe in runs[-3:]] == study["best"]["seeds"] == [1000, 1001, 1002]

    with (tmp_path / "study/effects.csv").open(encoding="utf-8-sig") as file:
        assert [row["verdict"] for row in csv.DictReader(file)] == ["inconclusive", "helps"]
    again = trickbag.train(data, out=tmp_path / "best", recipe=study["recipe"], seed=1000)
    assert again.metrics["top1"] == study["best"]["scores"][0]
    assert study["best"]["test_score"] > 90
    assert "helps" in shell("resume", tmp_path / "study")[1]


def test_arms_differ_from_the_base_in_one_factor_and_identical_ones_run_once(ablate, runs):
    study = ablate(tricks="mixup,label_smoothing", vary={"mixup": [0, 0.2]}, label_smoothing=0.3)
    sides = [(effect["with"], effect["without"]) for effect in study["effects"]]
    mixup = ("--mixup 0.2", "--mixup 0")
    assert sides == [mixup, ("--label-smoothing 0.3", "--label-smoothing 0"), mixup]
    assert [(run.mixup, run.label_smoothing, run.seed) for run in runs[:-2]] == [
        (*arm, seed) for seed in (0, 1) for arm in ((0, 0.3), (0.2, 0.3), (0, 0))
    ]


def test_an_interrupted_study_and_one_given_more_seeds_repeat_no_run(ablate, runs, monkeypatch):
    batch = Classification.batch

    def stopping(task, step, *rest):
        if (len(runs), step) == (3, 2):
            signal.raise_signal(signal.SIGTERM)
        return batch(task, step, *rest)

    monkeypatch.setattr(Classification, "batch", stopping)
    with pytest.raises(KeyboardInterrupt):
        ablate(tricks="mixup")
    with pytest.raises(InputError, match="another --tricks"):
        ablate(tricks="cutmix")
    first = ablate(tricks="mixup")["effects"][0]
    assert len(runs) == 6
    more = ablate(tricks="mixup", seeds=3)["effects"][0]
    assert more["scores_with"][:2] == first["scores_with"]
    assert len({(run.mixup, run.seed) for run in runs}) == len(runs) == 9
    assert ablate(tricks="mixup")["seeds"] == 3


def test_runs_share_frozen_features_only_where_they_are_the_same(ablate, data, foreign_weights, tmp_path, monkeypatch):
    recalled, recall = [], FeatureCache.get
    monkeypatch.setattr(FeatureCache, "get", lambda *a: recalled.append(recall(*a)) or recalled[-1])
    frozen = {"model": "test_resnet", "weights": foreign_weights, "pretrained": None, "size": 32, "epochs": 2}
    ablate(vary="freeze=3,2", crop=False, flip=False, **frozen)
    assert [found is not None for found in recalled[2:6]] == [False] * 4  # After the two rehearsals.

    recalled.clear()
    options = QUICK | frozen | {"freeze": 3, "lr": 1e-4}
    shared = trickbag.ablate(data, out=tmp_path / "shared", tricks="dropout", seeds=2, **options)
    assert [found is not None for found in recalled[2:]] == [False] + [True] * 5
    alone = trickbag.train(data, out=tmp_path / "alone", seed=1, dropout=0.2, **options)
    assert alone.metrics["top1"] == shared["effects"][0]["scores_with"][1]


def test_a_runs_network_is_freed_without_the_garbage_collector(ablate, monkeypatch):
    networks, alive, score = [], [], Classification.score

    def counting(task, split):
        networks.append(weakref.ref(next(task.model.parameters())))
        alive.append(sum(network() is not None for network in networks))
        return score(task, split)

    monkeypatch.setattr(Classification, "score", counting)
    gc.disable()
    try:
        ablate(tricks="mixup")
    finally:
        gc.enable()
    assert (len(alive), max(alive) <= 2) == (8, True), alive  # Two of the six runs score the test split too.


def test_changed_data_stops_a_study(tmp_path):
    data, options = make_classes(tmp_path / "data", {"red": 9, "blue": 9}), QUICK | {"out": tmp_path / "study"}
    trickbag.ablate(data, tricks="mixup", seeds=2, **options)
    (data / "red/0.png").unlink()
    with pytest.raises(InputError, match="data has changed"):
        trickbag.ablate(data, tricks="mixup", seeds=3, **options)


def test_a_teacher_is_not_trained_on_changed_data(tmp_path, monkeypatch, runs):
    data, options = make_classes(tmp_path / "data", {"red": 9, "blue": 9}), QUICK | {"out": tmp_path / "study"}
    with monkeypatch.context() as patch:
        patch.setattr(Study, "run", lambda _: {})
        trickbag.ablate(data, ladder="refinements", seeds=2, **options)
    make_classes(data, {"red": 1}, seed=5)
    with pytest.raises(InputError, match="data has changed"):
        trickbag.resume(tmp_path / "study")
    assert not runs


def test_a_run_whose_last_step_ruins_it_has_diverged_as_in_train(ablate, train):
    one_step = {"optimizer": "sgd", "batch_size": 48}
    with pytest.raises(trickbag.TrainingDiverged):
        train(lr=1e30, **one_step)
    (effect,) = ablate(vary="lr=1e30,0.03", **one_step)["effects"]
    assert (effect["diverged"], effect["scores_without"]) == (2, [0, 0])


def test_runs_may_be_shorter_than_an_epoch(ablate, runs):
    assert ablate(vary="epochs=0.2,0.5", epochs=None)["runs"] == 6
    assert [run.epochs for run in runs[:4]] == [0.2, 0.5, 0.2, 0.5]


def test_runs_share_their_data_only_where_it_is_the_same(ablate, monkeypatch):
    prepared, used, prepare, score = [], [], setup.prepare, Classification.score
    monkeypatch.setattr(setup, "prepare", lambda *a: prepared.append(a[1].size[0]) or prepare(*a))
    monkeypatch.setattr(Classification, "score", lambda task, split: used.append(task.data) or score(task, split))
    ablate(tricks="mixup", vary={"size": [8]})
    assert [next(data.val.views()).shape[0] for data in used[:6]] == [16, 16, 8] * 2
    assert prepared[:6] == [16, 8] * 3  # For the plan and for each seed.


def test_the_totals_count_every_run_that_the_study_made(ablate, monkeypatch):
    made = []

    def planted(_, arm, seed, *__):
        made.append(seed)
        if seed == 1001:
            return Result(7, 7)
        score = 0 if arm.values["mixup"] and arm.values["cutmix"] else 70 if arm.changes else 50
        metrics = {"top1": score, "test_top1": 80, "images": 1000}
        return Result(7, 7, 5, metrics, [100.0] * 10 * score + [0.0] * 10 * (100 - score))

    monkeypatch.setattr(Runner, "_train", planted)
    study = ablate(tricks="mixup,cutmix")
    assert made == [0, 0, 0, 1, 1, 1, 1000, 1001, 1000, 1001]  # The gains clash, so a second recipe is confirmed.
    assert (study["runs"], study["step_seconds"]) == (10, 8 * 5)
    assert (study["best"]["score"], study["best"]["test_score"]) == (35, 40)
    assert 70 <= ablate(tricks="mixup,cutmix")["seconds"] < 77


def planned(ablate, tmp_path, monkeypatch, **options):
    monkeypatch.setattr(Study, "run", lambda _: {})
    ablate(**options)
    return Design.read(tmp_path / "study/design.json")


def test_by_default_every_trick_that_applies_is_toggled_against_the_base(ablate, tmp_path, monkeypatch):
    design = planned(ablate, tmp_path, monkeypatch, precision="float32")
    tried, skipped = {pair.name for pair in design.pairs}, {entry["name"] for entry in design.skipped}
    assert tried >= {"mixup", "ema", "flip", "random-crop", "muon", "cosine-decay", "acnet", "whitening", "large-batch"}
    assert skipped >= {"freezing", "distillation"}
    assert not tried & {"winograd", "compile", "float16", "resnet-d"}
    assert all(design.base in (design.arms[pair.on].values, design.arms[pair.off].values) for pair in design.pairs)


def test_the_base_is_planned_so_that_the_arms_apply(ablate, tmp_path, monkeypatch):
    design = planned(ablate, tmp_path, monkeypatch, tricks="zero-gamma", model=None, pretrained=None)
    assert {(arm.values["pretrained"], arm.values["zero_gamma"]) for arm in design.arms.values()} == {
        (False, True),
        (False, False),
    }


def test_resnet_tweaks_keep_the_bases_depth(ablate, tmp_path, monkeypatch):
    design = planned(ablate, tmp_path, monkeypatch, tricks="resnet-c", model="resnet18", batch_size=2)
    assert [arm.values["model"] for arm in design.arms.values()] == ["resnet18", "resnet18c"]


def test_a_timed_runs_recipe_gives_all_arms_its_epochs(ablate, tmp_path, monkeypatch):
    (recipe := tmp_path / "timed.toml").write_text(f"epochs = 2\npace = '{'1 ' * 12}{'0 ' * 88}'")
    design = planned(ablate, tmp_path, monkeypatch, tricks="large-batch", recipe=recipe, epochs=None)
    assert [(arm.values["batch_size"], arm.values["epochs"]) for arm in design.arms.values()] == [(8, 2), (32, 2)]


def test_a_pretrained_network_is_not_compared_with_an_untrained_one(ablate, trained):
    for models in (["sprint16", trained.path], [trained.path, "sprint16"]):
        with pytest.raises(InputError, match="only one of the networks has pretrained weights"):
            ablate(vary={"model": models}, model=None, pretrained=None)


def test_what_might_mislead_is_said_and_a_changed_teacher_is_refused(ablate, train, data, tmp_path, capfd):
    teacher = train(data / "val").path
    study = ablate(vary={"teacher": [teacher], "batch_size": [8, 256]}, batch_size=None)
    leak, shrunk = study["notes"]
    assert ("has learnt 96 of the scored images" in leak, "--batch-size 48 in place of 256" in shrunk) == (True, True)
    assert leak in capfd.readouterr().err
    with pytest.raises(InputError, match="cannot change --accumulate"):
        trickbag.resume(tmp_path / "study", accumulate=2)
    (train(data / "val", seed=1).path / "model.safetensors").replace(teacher / "model.safetensors")
    with pytest.raises(InputError, match="teacher have changed"):
        ablate(vary={"teacher": [teacher], "batch_size": [8, 256]}, batch_size=None, seeds=3)


@pytest.mark.parametrize(
    ("asked", "gains", "best"),
    [
        ({"tricks": "nesterov"}, {"nesterov": -20, "sgd": -40}, []),
        ({"tricks": "mixup,cutmix,dropout"}, {"mixup": 20, "cutmix": 10}, ["--mixup 0.2", "--cutmix 1"]),
        ({"tricks": "mixup,cutmix"}, {"mixup": 20, "cutmix": 10, "both": -60}, ["--mixup 0.2"]),
        ({"vary": ["optimizer=muon,adamw", "lr=0.01,0.05"]}, {"adamw": 20, "fast": 10}, ["--optimizer adamw"]),
    ],
    ids=["both sides lose to the base", "gains add up", "gains clash", "a rate belongs to its optimiser"],
)
def test_the_best_recipe_has_only_what_was_shown_to_gain(ablate, monkeypatch, asked, gains, best):
    def planted(_, arm, *__):
        values = arm.values
        has = {values["optimizer"], *(name for name in ("mixup", "cutmix") if values[name])}
        has |= {"both"} if has >= {"mixup", "cutmix"} else {"fast"} if values["lr"] == 0.05 else set()
        score = 50 + sum(gains.get(name, 0) for name in has)
        return Result(1, 1, 1, {"top1": score, "images": 1000}, [100.0] * 10 * score + [0.0] * 10 * (100 - score))

    monkeypatch.setattr(Runner, "_train", planted)
    changes = ablate(**asked)["best"]["changes"]
    assert [change for change in changes if change not in ("--lr 0.003", "--momentum 0.9")] == best


def test_the_efficient_ladder_stacks_and_scales_the_rate(ablate, tmp_path, monkeypatch):
    design = planned(ablate, tmp_path, monkeypatch, ladder="efficient", model="test_resnet", epochs=4)
    steps = [design.base, *(design.arms[pair.on].values for pair in design.pairs)][:5]
    assert [(s["batch_size"], s["lr"] * 2560, s["warmup_epochs"], s["zero_gamma"], s["bias_decay"]) for s in steps] == [
        (8, 8, 0, False, True),
        (32, 32, 0, False, True),
        (32, 32, 1, False, True),
        (32, 32, 1, True, True),
        (32, 32, 1, True, False),
    ]
    assert [pair.off for pair in design.pairs[1:]] == [pair.on for pair in design.pairs[:-1]]


def test_the_tweaks_ladder_goes_from_a_to_d(ablate, tmp_path, monkeypatch):
    design = planned(ablate, tmp_path, monkeypatch, ladder="tweaks", model="resnet18", batch_size=2)
    assert [arm.values["model"] for arm in design.arms.values()] == [f"resnet18{kind}" for kind in "abcd"]


def test_the_refinements_ladder_trains_its_teachers_as_the_paper_does(ablate, runs):
    study = ablate(ladder="refinements", epochs=0.6)
    assert [effect["paper"] for effect in study["effects"]] == [0.75, 0.40, 0.36, 0.84, 0.14]
    taught = [(run.schedule, run.label_smoothing, run.mixup, run.epochs, run.temperature) for run in runs[2:8]]
    assert taught == [
        ("step", 0, 0, 0.6, None),
        ("cosine", 0, 0, 0.6, None),
        ("cosine", 0.1, 0, 0.6, None),
        ("cosine", 0.1, 0, 0.6, 20),
        ("cosine", 0.1, 0.2, 1, None),
        ("cosine", 0.1, 0.2, 1, 20),
    ]
    assert [trickbag.load(run.teacher).recipe.mixup for run in runs[2:8] if run.teacher] == [0, 0.2]
    assert read_recipe(Path(study["recipe"]))["model"] == "sprint16"
    results = [json.loads(path.read_text()) for path in Path(study["path"], "results").iterdir()]
    assert (study["runs"], all(result["step_seconds"] for result in results)) == (len(runs), True)
    assert study["step_seconds"] == pytest.approx(sum(result["step_seconds"] for result in results))


@pytest.mark.parametrize(("slowdown", "seeds"), [(1, 4), (1.5, 3)])
def test_a_time_budget_covers_the_whole_study_with_equal_arms(ablate, runs, monkeypatch, slowdown, seeds):
    now, batch = [0.0], Classification.batch

    def slow(*arguments):
        now[0] += slowdown if runs else 1
        return batch(*arguments)

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(measurements, "_speed", lambda *_: 1e8)
    monkeypatch.setattr(Classification, "batch", slow)
    study = ablate(tricks="mixup", seeds=4, epochs=None, time="120s")
    assert 85 <= study["seconds"] <= 120
    assert (study["seeds"], len({run.epochs for run in runs})) == (seeds, 1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tricks": "mixupp"}, "Did you mean mixup"),
        ({"tricks": "optimizer"}, "--vary optimizer=A,B"),
        ({"tricks": "distillation"}, "--teacher RUN"),
        ({"tricks": "freezing"}, "freezing cannot be studied.*not pretrained"),
        ({"tricks": "freezing,whitening"}, "Study them apart"),
        ({"tricks": "large-batch", "batch_size": 48}, "changes nothing"),
        ({"tricks": "resnet-d"}, "not a plain ResNet"),
        ({"vary": "lr"}, "has no values"),
        ({"vary": "lr=fast,slow"}, "--lr must be"),
        ({"vary": "seed=1,2"}, "raise --seeds"),
        ({"vary": "size=16,32"}, "both set and varied"),
        ({"seeds": 1}, "one seed shows no noise"),
        ({"ladder": "tweaks"}, "changes to a ResNet"),
        ({"ladder": "refinements", "mixup": 1}, "one of the ladder's steps"),
        ({"ladder": "efficient", "tricks": "mixup"}, "its own steps"),
        ({"tricks": "mixup", "epochs": None, "time": "1s"}, "too short for 6 runs"),
        ({"vary": "epochs=1,2", "epochs": None, "time": "1h"}, "--time"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused(ablate, tmp_path, options, reason):
    with pytest.raises(InputError, match=reason):
        ablate(**options)
    assert not (tmp_path / "study").exists()
