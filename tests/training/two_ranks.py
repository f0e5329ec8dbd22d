"""What each rank does for test_ranks.py. One launch serves many tests, since starting PyTorch is slow."""

import json
import multiprocessing
import os
import signal
import sys
import time
from functools import partial
from multiprocessing import shared_memory
from pathlib import Path

from trickbag.tasks.classification.task import Classification

sys.path.insert(0, str(Path(__file__).parents[1]))
import torch
from all_at_once import METRICS, stream_stop_and_resume

import trickbag
from trickbag.planning import measurements

scratch, rank = Path(sys.argv[1]), int(os.environ["RANK"])
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt * rank)  # A machine whose ranks did not fail counts none.
batch, steps, before_step = Classification.batch, [], {}


def watched(self, step, *rest):
    steps.append(step)
    before_step.pop(step, float)()
    return batch(self, step, *rest)


Classification.batch = watched
# As on macOS and Windows, and in a container whose shared memory has no room.
multiprocessing.set_start_method("spawn")
torch.UntypedStorage._share_fd_cpu_ = torch.UntypedStorage._share_filename_cpu_ = shared_memory.SharedMemory = None
torch.compile = partial(torch.compile, backend="aot_eager")  # Traced, but without a minute of generating code.
os.chdir(scratch)
jobs = json.loads(Path("jobs.json").read_text())

# The first attempt loses a rank, and torchrun starts both again.
if attempt == 0 and rank == 1:
    before_step[9] = lambda: os.kill(os.getpid(), signal.SIGKILL)
seen = {"restarted": trickbag.train(**jobs["restarted"]).metrics}

for name in ("unbroken", "no batch norm", "five to score", "one to score", "compiled", "three images"):
    seen[name] = trickbag.train(out=name, **jobs[name]).metrics

before_step |= {11: lambda: signal.raise_signal(signal.SIGTERM)} if rank == 1 else {}
try:
    trickbag.train(out="stopped", **jobs["unbroken"])
except KeyboardInterrupt:
    try:
        trickbag.train(out="stopped", **jobs["unbroken"] | {"mixup": 0.1})
    except trickbag.InputError as error:
        seen["refusal"] = str(error)
    seen["stopped"] = trickbag.resume("stopped").metrics

for task in METRICS:
    stream_stop_and_resume(jobs[task], task)

steps.clear()
seen["study"] = trickbag.ablate(out="study", **jobs["study"])
seen["study steps"] = len(steps)

# The ranks measure unlike speeds, on clocks that move with the steps at unlike rates.
steps.clear()
measurements._speed = lambda *_: 1e8 * 100**rank
time.monotonic = lambda: len(steps) * (1 + rank)
seen["timed"] = trickbag.train(out="timed", **jobs["timed"]).metrics
seen["timed steps"] = len(steps)
Path(f"rank{rank}.json").write_text(json.dumps(seen))
