"""Kill runs with SIGKILL at random moments, resume them, and compare them with an unbroken run.

Usage: python tests/training/kills.py COUNT EMPTY_FOLDER
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import torch._dynamo  # Once, for all the forks.
from pictures import make_classes

import trickbag.tasks.classification.task  # noqa: F401
from trickbag.cli import main

OPTIONS = "--model sprint16 --size 24 --epochs 2 --batch-size 32 --mixup 0.4 --dropout 0.2 --ema --device cpu"
# A kill comes a random while after one of these appears.
MOMENTS = {
    "anywhere": (lambda run, cache: (run / "request.json").exists(), 1.0),
    "the cache build": (lambda run, cache: any(cache.rglob("pixels*")), 0.03),
    "a save": (lambda run, cache: (run / "checkpoint.safetensors").exists() and any(run.glob(".check*")), 0.001),
    "the final files": (lambda run, cache: (run / "split.json").exists(), 0.02),
}


def start(cache, *arguments):
    if child := os.fork():
        return child
    os.environ["TRICKBAG_CACHE"] = str(cache)
    torch.set_num_threads(1)
    for descriptor in (1, 2):
        os.dup2(os.open(f"{cache}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    return os._exit(main([str(argument) for argument in arguments]))


def finish(cache, *arguments):
    assert os.waitpid(start(cache, *arguments), 0)[1] == 0, Path(f"{cache}.log").read_text()


def kill_and_resume(count, scratch):
    data = make_classes(scratch / "data", {"red": 200, "green": 200, "blue": 200})
    train = ["train", data, *OPTIONS.split(), "--checkpoint-every", "0.05s", "--out"]
    finish(scratch / "cache", *train, scratch / "unbroken")
    seconds, rng = json.loads((scratch / "unbroken/metrics.json").read_text())["seconds"], random.Random(0)
    for number in range(count):
        run, cache = scratch / f"run{number}", scratch / f"cache{number}"
        moment, (has_come, spread) = list(MOMENTS.items())[number % len(MOMENTS)]
        child = start(cache, *train, run)
        if moment == "a save":
            time.sleep(rng.uniform(0.2, 0.7) * seconds)
        while not has_come(run, cache) and not (run / "metrics.json").exists():
            has_ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            assert not has_ended or (run / "metrics.json").exists(), Path(f"{cache}.log").read_text()
            time.sleep(0.0002)
        time.sleep(rng.uniform(0, spread * seconds if moment == "anywhere" else spread))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        left = sorted(path.name for path in run.iterdir())
        finish(cache, "resume", run)
        assert (run / "model.safetensors").read_bytes() == (scratch / "unbroken/model.safetensors").read_bytes()
        assert {path.name for path in run.iterdir()} == {path.name for path in (scratch / "unbroken").iterdir()}
        step = json.loads((run / "metrics.json").read_text())["resumed_from_step"]
        print(
            f"Killed in {moment}, leaving {' '.join(left)}; resumed from step {step} to the same weights.", flush=True
        )


if __name__ == "__main__":
    kill_and_resume(int(sys.argv[1]), Path(sys.argv[2]))
