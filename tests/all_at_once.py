"""One run for each task with every feature that it takes, which covers all their pairs."""

import signal
import time
from contextlib import contextmanager

import pytest
from pictures import QUICK, make_classes, same_weights
from rectangles import DENSE, make_boxes, make_masks, write

import trickbag
from trickbag.interrupts import Terminated
from trickbag.planning import measurements
from trickbag.tasks.classification.task import Classification
from trickbag.tasks.dense.task import DenseTask

METRICS = {"classify": "top1", "detect": "map", "segment": "miou"}
STOPPED_IN = 5


def jobs_with_everything(root, teacher):
    """The arguments of `train`, with a budget for about 30 steps."""
    photos = make_classes(root / "photos", {"blue": 12, "green": 12, "red": 12}, seed=5)
    rows = [f"photos/{path.relative_to(photos)},{path.parent.name}" for path in sorted(photos.rglob("*.png"))]
    table = write(root / "labels.csv", "\n".join(["path,label", *rows]))
    common = {"reparam": "acnet", "ema": True, "epochs": None, "time": "30s", "batch_size": 8}
    return {
        "classify": QUICK | common | {"data": str(table), "teacher": str(teacher)},
        "detect": DENSE | common | {"data": str(make_boxes(root / "boxes", {"train": 24}))},
        "segment": DENSE | common | {"data": str(make_masks(root / "masks", {"train": 24})), "lr": 0.02},
    }


@contextmanager
def a_second_a_step(stop_in):
    steps = []

    def counted(batch):
        def count(task, step, *rest):
            steps.append(step)
            if len(steps) == stop_in:
                signal.raise_signal(signal.SIGTERM)
            return batch(task, step, *rest)

        return count

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: float(len(steps)))
        patch.setattr(measurements, "_speed", lambda *_: 1e9)
        for task in (Classification, DenseTask):
            patch.setattr(task, "batch", counted(task.batch))
        yield patch


def stream_stop_and_resume(job, out):
    """Then replay its recipe into `out`-replay, unbroken and from the cache."""
    with a_second_a_step(STOPPED_IN) as patch:
        patch.setenv("TRICKBAG_CACHE_LIMIT", "0")
        with pytest.raises(Terminated):
            trickbag.train(out=out, **job)
        trickbag.resume(out)
    trickbag.train(job["data"], out=f"{out}-replay", recipe=out)


def check_run(out, task, job):
    run, metric = trickbag.load(out), METRICS[task]
    assert (run.recipe.task, run.recipe.reparam, run.recipe.ema) == (task, "acnet", True)
    assert (run.metrics["resumed_from_step"], "teacher_top1" in run.metrics) == (STOPPED_IN, task == "classify")
    assert 25 <= run.metrics["steps"] <= run.metrics["seconds"] <= 30
    assert same_weights(run, trickbag.load(f"{out}-replay"))
    scores = trickbag.evaluate(run, job["data"])
    assert (scores["images"], scores["trained_on"]) == (run.metrics["images"], 0)
    assert scores[metric] == pytest.approx(run.metrics[metric], abs=1e-3)
    assert scores[metric] > {"classify": 90, "detect": 1, "segment": 50}[task]
    return run
