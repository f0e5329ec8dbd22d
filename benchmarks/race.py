"""Race tuned timm and trickbag as whole processes with a cold cache, and draw accuracy against time.

trickbag's runs are kept under runs/.

python benchmarks/race.py fine-tune flowers --speedup 4 --same-epochs
python benchmarks/race.py scratch imagenette --speedup 2 3 --plot scratch.png
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import timm
from matplotlib.figure import Figure
from peer import SETTINGS

PEER = Path(__file__).with_name("peer.py")
HEADER = "| Run | Top-1 (each seed) | Seconds | Longest | Speed-up | Peak GB |\n|---|---|---|---|---|---|"
REFUSED = 2  # trickbag's exit status, as for a budget that is too short.


def timed(command):
    """One process's seconds, top-1 and peak memory in GB. A refused run scores NaN."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, *map(str, command)]
        started = time.monotonic()
        process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"TRICKBAG_CACHE": scratch})
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
    if os.waitstatus_to_exitcode(status) not in (0, REFUSED):
        sys.exit(f"Failed: {' '.join(command)}")
    score = math.nan if status else json.loads(output)["top1"]
    return seconds, score, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def contest(name, command, seeds, peer_seconds=None):
    seconds, scores, memory = zip(*(timed([*command, "--seed", seed]) for seed in range(seeds)), strict=True)
    each = ", ".join(f"{score:.2f}" for score in scores)
    ratio = (peer_seconds or fmean(seconds)) / fmean(seconds)
    row = f"{name} | {fmean(scores):.2f} ({each}) | {fmean(seconds):.0f} | {max(seconds):.1f} | {ratio:.2f}x"
    print(f"| {row} | {max(memory):.1f} |", flush=True)
    return list(zip(seconds, scores, strict=True))


def draw(panels, path):
    """A panel for each data set, with each contestant's (seconds, top-1)."""
    columns = min(3, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(5 * columns, 3.6 * rows), layout="constrained")
    for place, (title, points) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for name, runs in points.items():
            axes.scatter(*zip(*runs, strict=True), label=name)
        axes.set(title=title, xlabel="Seconds, whole process", ylabel="Validation top-1 (%)", xlim=(0, None))
        axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("race", choices=SETTINGS)
    parser.add_argument("data", type=Path, help="a folder with train/ and val/")
    parser.add_argument("--size", type=int, help="for both sides")
    parser.add_argument("--epochs", type=int, help="the peer's")
    parser.add_argument("--speedup", type=float, nargs="*", default=[3], help="give trickbag the peer's time over this")
    parser.add_argument("--same-epochs", action="store_true", help="also give trickbag the peer's epochs")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, help="by default as many")
    parser.add_argument("--plot", type=Path, default="race.png")
    given = parser.parse_args()
    settings = SETTINGS[given.race]
    size, epochs = given.size or settings["size"], given.epochs or settings["epochs"]

    ours = ["-m", "trickbag", "train", given.data.resolve(), "--json", "--size", size]
    if given.race != "scratch":
        timm.create_model(settings["model"], pretrained=True)  # Neither side's time includes the download.
        ours += ["--model", settings["model"]]
    else:
        ours += ["--no-pretrained"]

    print(HEADER)
    peer = [PEER, given.race, given.data.resolve(), "--size", size, "--epochs", epochs]
    points = {"timm": contest("timm", peer, given.peer_seeds or given.seeds), "trickbag": []}
    peer_seconds = fmean(seconds for seconds, _ in points["timm"])
    lengths = [f"--epochs={epochs}"] * given.same_epochs
    for length in lengths + [f"--time={int(peer_seconds / speedup)}s" for speedup in given.speedup]:
        points["trickbag"] += contest(f"trickbag {length}", [*ours, length], given.seeds, peer_seconds)
    draw({given.data.name: points}, given.plot)


if __name__ == "__main__":
    main()
