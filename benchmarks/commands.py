"""Time every command on one data set, each interface with a cold cache, and print a table.

The shell's times are of whole processes. Python's are of calls in one process, whose first `train` imports PyTorch.

Usage: python benchmarks/commands.py DATA [NAME=VALUE ...]    (the options of `train` and `ablate`)
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trickbag
from trickbag.console import quiet


def job(data, folder, options):
    """Each command's name, its words in the shell and its call in Python."""
    run, study, onnx = folder / "run", folder / "study", folder / "run/model.onnx"
    flags = [{"true": f"--{k}", "false": f"--no-{k}"}.get(v, f"--{k}={v}") for k, v in options.items()]
    named = {name.replace("-", "_"): {"true": True, "false": False}.get(v, v) for name, v in options.items()}
    yield "check", ["check", data], lambda: trickbag.check(data)
    yield "train", ["train", data, "--out", run, *flags], lambda: trickbag.train(data, out=run, **named)
    yield "eval", ["eval", run, data], lambda: trickbag.evaluate(run, data)
    yield "predict", ["predict", run, data], lambda: trickbag.load(run).predict(data)
    yield "export", ["export", run], lambda: trickbag.export(run)
    yield "export --int8", ["export", run, "--int8"], lambda: trickbag.export(run, int8=True)
    yield "predict, ONNX", ["predict", onnx, data], lambda: trickbag.load(onnx).predict(data)
    yield (
        "ablate",
        ["ablate", data, "--out", study, "--tricks", "mixup", "--seeds", 2, *flags],
        lambda: trickbag.ablate(data, out=study, tricks="mixup", seeds=2, **named),
    )


def seconds_of_each(data, options, in_shell):
    seconds = {}
    with tempfile.TemporaryDirectory() as scratch, quiet():
        os.environ["TRICKBAG_CACHE"] = f"{scratch}/cache"
        for name, words, call in job(data, Path(scratch), options):
            started = time.monotonic()
            if in_shell:
                ended = subprocess.run([sys.executable, "-m", "trickbag", *map(str, words)], capture_output=True)
                if ended.returncode:
                    sys.exit(ended.stderr.decode())
            else:
                call()
            seconds[name] = time.monotonic() - started
    return seconds


if __name__ == "__main__":
    data, options = sys.argv[1], dict(option.split("=") for option in sys.argv[2:])
    for interface in ("Shell", "Python"):
        seconds = seconds_of_each(data, options, interface == "Shell")
        if interface == "Shell":
            print("| |", " | ".join(seconds), "|\n" + "|---" * (len(seconds) + 1) + "|")
        print(f"| {interface} |", " | ".join(f"{each:.1f}" for each in seconds.values()), "|", flush=True)
