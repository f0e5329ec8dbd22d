"""Any two features work together, or are refused with the reason. tests/training/test_ranks.py adds two ranks."""

import pytest
from all_at_once import METRICS, check_run, jobs_with_everything, stream_stop_and_resume
from pictures import make_classes

import trickbag
from trickbag import InputError


@pytest.fixture(scope="module")
def jobs(trained, tmp_path_factory):
    return jobs_with_everything(tmp_path_factory.mktemp("data"), trained.path)


@pytest.fixture(scope="module")
def runs(jobs, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for task, job in jobs.items():
        stream_stop_and_resume(job, root / task)
    return root


@pytest.mark.parametrize("task", METRICS)
def test_a_streamed_and_resumed_run_by_time_equals_its_unbroken_replay(jobs, runs, task):
    check_run(runs / task, task, jobs[task])


@pytest.mark.parametrize(("task", "int8"), [("classify", True), ("detect", False), ("segment", True)])
def test_its_exported_file_scores_as_it_does(jobs, runs, task, int8, monkeypatch):
    """An int8 file is made from the float one."""
    monkeypatch.setenv("TRICKBAG_CACHE_LIMIT", "0")
    metric, exported = METRICS[task], trickbag.export(runs / task, int8=int8)
    assert exported[f"{metric}_source"] == pytest.approx(trickbag.load(runs / task).metrics[metric], abs=1e-3)
    assert exported[metric] == pytest.approx(exported[f"{metric}_source"], abs=1 if int8 else 0.1)
    assert trickbag.evaluate(exported["path"], jobs[task]["data"])[metric] == pytest.approx(exported[metric])


def test_a_run_with_branches_teaches_at_its_own_score(jobs, runs, train):
    student = train(jobs["classify"]["data"], teacher=runs / "classify")
    assert student.metrics["teacher_top1"] == trickbag.load(runs / "classify").metrics["top1"]


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_teachers_and_tables_are_for_classifiers(jobs, runs, task, train, trained, tmp_path):
    with pytest.raises(InputError, match="cannot apply: it needs one label"):
        trickbag.train(out=tmp_path / "taught", teacher=trained.path, **jobs[task])
    with pytest.raises(InputError, match=f"trained to {task}"):
        train(make_classes(tmp_path / "same classes", {"blue": 5, "red": 5}), teacher=runs / task)
    with pytest.raises(InputError, match="For boxes or masks, give the folder"):
        train(jobs["classify"]["data"], task=task)
    with pytest.raises(InputError, match="For boxes or masks, give the folder"):
        trickbag.evaluate(runs / task, jobs["classify"]["data"])
