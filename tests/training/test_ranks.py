"""Two real processes under torchrun, on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from all_at_once import METRICS, check_run, jobs_with_everything
from pictures import QUICK, make_classes, same_weights, weights

import trickbag
from trickbag.distributed import World


def folder_of(tmp_path_factory, train, val):
    root = tmp_path_factory.mktemp("few")
    make_classes(root / "train", train)
    make_classes(root / "val", val, seed=1)
    return str(root)


@pytest.fixture(scope="module")
def ranks(shapes, trained, foreign_weights, tmp_path_factory):
    scratch, plain = tmp_path_factory.mktemp("ranks"), QUICK | {"data": str(shapes)}
    tuned = plain | {"model": "test_resnet", "weights": str(foreign_weights), "pretrained": None, "epochs": 4}
    tuned |= {"mixup": 0.4, "dropout": 0.2, "ema": True, "validate_every": 1}
    jobs = {
        "unbroken": tuned,
        "restarted": tuned | {"checkpoint_every": 1e-9},
        "no batch norm": plain
        | {"data": str(shapes / "train"), "model": "test_convnext", "size": 32, "batch_size": 9, "epochs": 2}
        | {"recipe": "efficient", "precision": "float32", "cutmix": 1, "mixup": 1, "dropout": 0.2, "accumulate": 2},
        "five to score": plain
        | {"data": folder_of(tmp_path_factory, {"red": 8, "blue": 8}, {"red": 3, "blue": 2})}
        | {"batch_size": 4},
        "compiled": plain
        | {"data": folder_of(tmp_path_factory, {"red": 8, "blue": 8}, {"red": 5, "blue": 5})}
        | {"compile": True, "batch_size": 4, "epochs": 3},
        "one to score": plain | {"data": folder_of(tmp_path_factory, {"red": 8, "blue": 8}, {"red": 1})},
        "three images": plain | {"data": folder_of(tmp_path_factory, {"red": 2, "blue": 1}, {"red": 1}), "epochs": 3},
        "timed": plain | {"epochs": None, "time": "20s"},
        "study": plain | {"tricks": "mixup", "seeds": 2, "epochs": 2},
        **jobs_with_everything(scratch, trained.path),
    }
    (scratch / "jobs.json").write_text(json.dumps(jobs))
    launch = ["--nproc-per-node=2", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = Path(__file__).with_name("two_ranks.py")
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, "--local-addr=127.0.0.1", script, scratch],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((scratch / f"rank{rank}.json").read_text()) for rank in range(2))
    return SimpleNamespace(
        jobs=jobs,
        seen=first,
        other=second,
        notes=done.stderr,
        folder=scratch,
        open=lambda name: trickbag.load(scratch / name),
    )


@pytest.mark.parametrize(("count", "sizes"), [(5, [3, 2]), (1, [1, 0]), (8, [3, 3, 2])])
def test_shares_cover_everything_once(count, sizes):
    shares = [list(range(count))[World(rank, len(sizes)).shard(count)] for rank in range(len(sizes))]
    assert [len(share) for share in shares] == sizes
    assert [number for share in shares for number in share] == list(range(count))


def test_two_ranks_match_one_process_in_split_rate_and_weights(ranks, tmp_path):
    alone, together = trickbag.train(out=tmp_path, **ranks.jobs["no batch norm"]), ranks.open("no batch norm")
    assert together.split["val"] == alone.split["val"]
    assert together.recipe.lr == pytest.approx(0.1 * 9 / 256)
    torch.testing.assert_close(weights(together), weights(alone), atol=1e-5, rtol=0)


def test_a_signal_to_one_rank_stops_both_and_they_resume_to_the_same_weights(ranks):
    assert ranks.seen["stopped"]["resumed_from_step"] == 12
    assert same_weights(ranks.open("stopped"), ranks.open("unbroken"))
    assert "--mixup 0.4, not --mixup 0.1" in ranks.other["refusal"]


def test_a_restart_by_torchrun_resumes_without_out(ranks, shapes):
    assert ranks.seen["restarted"]["resumed_from_step"] == 9
    assert same_weights(ranks.open(f"runs/{shapes.name}"), ranks.open("unbroken"))


@pytest.mark.parametrize(
    ("name", "images"), [("five to score", 5), ("one to score", 1), ("compiled", 10), ("unbroken", 18)]
)
def test_each_image_is_scored_once_and_one_process_gives_the_logged_score(ranks, name, images):
    alone = trickbag.evaluate(ranks.open(name), ranks.jobs[name]["data"])
    assert ranks.seen[name] == ranks.other[name]
    assert (ranks.seen[name]["images"], ranks.seen[name]["top1"]) == (images, alone["top1"])


def test_three_images_shrink_the_batch_and_only_rank_0_says_so(ranks):
    assert ranks.open("three images").recipe.batch_size == 3
    assert ranks.notes.count("keeps only 1 of the ranks busy") == 1


def test_a_compiled_runs_checkpoint_has_the_networks_own_names(ranks):
    assert (ranks.open("compiled").recipe.compile, "Compiling failed" in ranks.notes) == (True, False)
    assert weights(ranks.open("compiled")).keys() == trickbag.create_model("sprint16").state_dict().keys()


def test_a_time_budget_ends_on_the_same_step_on_all_ranks(ranks):
    assert ranks.seen["timed steps"] == ranks.other["timed steps"] == sum(ranks.open("timed").recipe.pace) > 10


@pytest.mark.parametrize("task", METRICS)
def test_each_task_takes_every_feature_at_once(ranks, task):
    check_run(ranks.folder / task, task, ranks.jobs[task])


def test_a_study_spreads_its_runs_and_finds_what_one_process_does(ranks, tmp_path):
    alone = trickbag.ablate(out=tmp_path, **ranks.jobs["study"])["effects"][0]
    assert ranks.other["study"]["effects"][0]["scores_with"] == alone["scores_with"]
    rehearsed = 4
    assert ranks.seen["study steps"] - rehearsed + ranks.other["study steps"] == 6 * 12
    assert min(ranks.seen["study steps"] - rehearsed, ranks.other["study steps"]) >= 12
