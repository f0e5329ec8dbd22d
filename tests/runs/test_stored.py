"""What earlier releases wrote must open in every later one. Never remake the folders under stored/."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import trickbag
from trickbag.formats import VERSION


@pytest.fixture(params=range(1, VERSION + 1))
def stored(request, tmp_path, monkeypatch):
    for module, reader in ((pickle, "load"), (pickle, "loads"), (torch, "load")):
        monkeypatch.setattr(module, reader, lambda *_, **__: pytest.fail("Something was unpickled."))
    return shutil.copytree(Path(__file__).parents[1] / "stored" / str(request.param), tmp_path / "stored")


def test_a_finished_run_opens_whole_and_gives_the_answers_that_it_gave(stored):
    run = trickbag.load(stored / "finished", device="cpu")
    expected = json.loads((stored / "probabilities.json").read_text())
    found = [result["probabilities"] for result in run.predict(stored / "data/val")]
    assert found == [pytest.approx(probabilities, abs=1e-4) for probabilities in expected]
    assert (run.recipe.model, run.recipe.task, run.metrics["steps"]) == ("sprint16", "classify", 12)
    assert len(run.split["train"]) == trickbag.evaluate(run, stored / "data", split="all")["trained_on"] == 8


def test_its_recipe_and_its_weights_start_new_runs(stored):
    again = trickbag.train(stored / "data", out=stored / "again", recipe=stored / "finished/recipe.toml")
    further = trickbag.train(stored / "data", out=stored / "further", model=stored / "finished", epochs=1)
    assert (again.metrics["steps"], again.metrics["top1"], further.metrics["top1"]) == (12, 100, 100)


def test_an_unfinished_run_resumes(stored):
    metrics = trickbag.resume(stored / "unfinished", data=stored / "data").metrics
    assert (metrics["resumed_from_step"], metrics["steps"], metrics["top1"]) == (5, 12, 100)
