"""A task and a reader from outside the package. docs/architecture.md points here as its example."""

import csv
import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from pictures import noisy
from PIL import Image
from torch.nn import functional as F

import trickbag
from trickbag.data import readers
from trickbag.data.batches import Batches
from trickbag.data.index import Sample
from trickbag.data.readers.base import labelled_index
from trickbag.inference.outputs import Outputs
from trickbag.planning.network import settle_network
from trickbag.planning.plan import NetworkChoice
from trickbag.tasks import TASKS, TaskEntry
from trickbag.training.task import Task


@dataclass(frozen=True)
class Member:
    """An image source: a picture in an archive."""

    archive: Path
    name: str

    def read(self):
        return zipfile.Path(self.archive, self.name).read_bytes()

    def version(self):
        return str(self.archive.stat().st_mtime_ns)


class GradedArchive:
    """A reader: a zip file with a folder for each grade, 0, 1, 2 and so on."""

    layout, task = "an archive of grades", "grade"

    def matches(self, data):
        return data.path.suffix == ".zip"

    def read(self, data):
        with zipfile.ZipFile(data.path) as archive:
            names = archive.namelist()
        samples = [Sample(str(data.path / name), name[0], source=Member(data.path, name)) for name in names]
        return labelled_index(data, samples, root=data.path)


class Grades(Outputs):
    """The network's first output is the grade."""

    model_noun, answer_key = "grader", "grade"
    metric, metric_title, metric_unit, higher_is_better = "mae", "Mean absolute error", "", False

    def predict(self, output, source, options):
        return {"grade": float(output[0])}

    def compare(self, output, sample):
        return abs(float(output[0]) - int(sample.label))

    def scores(self, results):
        return {"mae": float(np.mean(results)), "images": len(results)}


class Grading(Task):
    @staticmethod
    def rules(draft, budget, hardware):
        draft.suggest(model="sprint16", pretrained=False, size=(16, 16), epochs=12, batch_size=8, optimizer="adamw")
        network, spec = settle_network(draft, draft.model, None, budget.data.classes)
        return NetworkChoice(network.model, spec, budget.cost(network.model, draft.size), None)

    def __init__(self, setup):
        super().__init__(setup)
        self.batches = Batches(self.data.train, self.data.classes, self.recipe, self.hardware.device)

    def batch(self, step, progress, rows):
        chosen, flips = (drawn[rows] for drawn in self.batches.draw(step))
        whole = self.batches.whole_boxes(chosen)
        grades = torch.tensor(self.batches.labels[chosen], dtype=torch.float32)
        return self.batches.cut(chosen, whole, flips, self.recipe.size), self.batches.upload(grades)

    def loss(self, batch, step, rows):
        images, grades = batch
        return F.mse_loss(self.model(self.inputs(images))[:, 0].float(), grades)


def picture(grade, rng):
    return Image.fromarray(noisy((50 + 50 * grade,) * 3, rng))


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "grade", TaskEntry(f"{__name__}:Grades", f"{__name__}:Grading"))
    monkeypatch.setattr(readers, "READERS", [GradedArchive(), *readers.READERS])
    rng = np.random.default_rng(0)
    with zipfile.ZipFile(tmp_path / "grades.zip", "w") as archive:
        for number in range(80):
            picture(number % 4, rng).save(file := io.BytesIO(), "png")
            archive.writestr(f"{number % 4}/{number}.png", file.getvalue())
    return tmp_path / "grades.zip"


def test_a_toy_task_trains_on_a_toy_reader_and_predicts_reports_and_exports(archive, shell, tmp_path):
    status, printed, notes = shell("train", archive, "--out", tmp_path / "run", "--lr", 0.02)
    assert (status, "read as an archive of grades" in notes, "Mean absolute error" in printed) == (0, True, True), notes
    run = trickbag.load(tmp_path / "run")
    assert run.metrics["mae"] < 0.4  # The best constant is wrong by 1.
    assert trickbag.evaluate(run, archive)["mae"] == pytest.approx(run.metrics["mae"], abs=1e-5)

    new = [picture(grade, np.random.default_rng(1)) for grade in (0, 3)]
    assert [each["grade"] for each in trickbag.predict(run, new)] == pytest.approx([0, 3], abs=0.5)
    exported = trickbag.export(run)["path"]
    assert [each["grade"] for each in trickbag.predict(exported, new)] == pytest.approx([0, 3], abs=0.5)

    assert "Mean absolute error" in (run.path / "report.html").read_text()
    assert json.loads((run.path / "report.json").read_text())["curves"]["val_mae"][-1][1] == run.metrics["mae"]
    with (run.path / "predictions.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == run.metrics["images"]


def test_a_study_knows_that_a_lower_score_is_better(archive, tmp_path):
    study = trickbag.ablate(archive, out=tmp_path / "study", task="grade", vary={"lr": [1e-6, 0.02]}, epochs=6, seeds=2)
    (effect,) = study["effects"]
    assert effect["delta"] == pytest.approx(effect["score_without"] - effect["score_with"])
    assert effect["delta"] > 0
