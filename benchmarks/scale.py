"""How time and memory grow from 60,000 to 600,000 small images, over a whole `trickbag train`. Linux only.

python benchmarks/scale.py make FOLDER      # 660,000 files, 2.7 GB on disk
python benchmarks/scale.py measure FOLDER   # each set with a cold cache, then with a warm one
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

COUNTS = 60_000, 600_000
SIDE = 16
OPTIONS = "--model sprint16 --no-pretrained --size 16 --batch-size 256 --device cpu"
# The command itself, which also notes when its imports end and when each step asks for its batch.
TRAIN = """
import json, sys, time
from trickbag.cli import main
from trickbag.training import loop
from trickbag.tasks.classification.task import Classification
imported, steps, batch = time.monotonic(), [], Classification.batch
Classification.batch = lambda *given: steps.append(time.monotonic()) or batch(*given)
status = main(sys.argv[2:])
open(sys.argv[1], "w").write(json.dumps([imported, steps]))
sys.exit(status)
"""


def make(folder, count, classes):
    """Noise around a colour for each class, so that all images differ. Names are as long as ImageNet's."""
    rng = np.random.default_rng(count)
    for number, colour in enumerate(rng.integers(0, 192, (classes, 3), dtype=np.uint8)):
        name = f"n{number:08}"
        (folder / name).mkdir(parents=True)
        for place, noise in enumerate(rng.integers(0, 64, (count // classes, SIDE, SIDE, 3), dtype=np.uint8)):
            Image.fromarray(colour + noise).save(folder / name / f"{name}_{place:05}.bmp")


def own_memory(pid):
    """In MB: what the process holds apart from mapped files."""
    found = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return sum(map(int, found)) * 1024 / 1e6


def measure(folder, count, epochs, cache):
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-c", TRAIN, f"{scratch}/times", "train", folder, "--out", f"{scratch}/run"]
        command += [*OPTIONS.split(), "--epochs", str(epochs)]
        started, peak = time.monotonic(), 0
        environment = os.environ | {"TRICKBAG_CACHE": str(cache)}
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peak = max(peak, own_memory(process.pid))
                time.sleep(0.02)
        ended = time.monotonic()
        if process.returncode:
            sys.exit(process.returncode)
        imported, steps = json.loads(Path(scratch, "times").read_text())
    return {
        "to the first step, s": steps[0] - started,
        "whole, s": ended - started,
        "whole less imports, us an image": (ended - imported) / count * 1e6,
        "start less imports, us an image": (steps[0] - imported) / count * 1e6,
        "median step, ms": np.median(np.diff(steps)) * 1e3,
        "peak memory, MB": peak,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["make", "measure"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=COUNTS)
    parser.add_argument("--classes", type=int, default=100)
    parser.add_argument("--starts", nargs="+", choices=["cold", "warm"], default=["cold", "warm"])
    parser.add_argument("--epochs", type=float, default=0.1)
    given = parser.parse_args()
    for count in given.counts:
        if given.action == "make":
            make(given.folder / str(count), count, given.classes)
            continue
        cache = given.folder / f"cache-{count}"
        for start in given.starts:
            if start == "cold":
                shutil.rmtree(cache, ignore_errors=True)
            figures = measure(given.folder / str(count), count, given.epochs, cache)
            listed = "; ".join(f"{name} {value:.1f}" for name, value in figures.items())
            print(f"{count:,} {start}: {listed}", flush=True)
