"""Check and time the CUDA path. Exits with an error if a check fails.

Usage: python benchmarks/gpu.py
"""

import statistics
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch
from steps import make_noise, step_seconds

import trickbag
from trickbag.data import batches

STEP = {"model": "resnet18", "pretrained": False, "size": 160, "batch_size": 256, "start_size": 1, "device": "cuda"}
VARIANTS = {
    "default": {},
    "AdamW": {"optimizer": "adamw"},
    "float16": {"precision": "float16"},
    "float32": {"precision": "float32"},
    "CUDA graphs": {"compile": True},
}


def host_waits_in_a_step(data, out):
    """How often PyTorch reports waiting for the device in steps 2 to 8, where no loss is read."""
    waits = []

    def pace(*_):
        for step in range(9):
            with warnings.catch_warnings(record=True, action="always") as caught:
                torch.cuda.set_sync_debug_mode("warn" if step >= 2 else "default")
                yield step / 9, (step + 1) / 9
                torch.cuda.set_sync_debug_mode("default")
            waits.extend(warning for warning in caught if "called a synchronizing" in str(warning.message))

    with mock.patch("trickbag.training.fit.fixed_pace", pace):
        trickbag.train(data, out=out, mixup=0.2, **STEP | {"batch_size": 32})
    return len(waits)


def main():
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n| Step | Images a second |\n|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        data = make_noise(Path(scratch, "data"), 1024, (200, 260))

        def show(name, options):
            seconds = statistics.median(step_seconds(data, 60, **STEP | options)[20:])
            print(f"| {name} | {STEP['batch_size'] / seconds:,.0f} |", flush=True)

        for name, options in VARIANTS.items():
            show(name, options)
        with mock.patch.object(batches, "_SHARE_OF_GPU_MEMORY", 0):
            show("data on the host", {})

        demo = trickbag.train("demo", out=Path(scratch, "demo"), epochs=10, device="cuda")
        on_cpu = trickbag.evaluate(demo.path, "demo", device="cpu")["top1"]
        checks = {
            "the demo reaches 85%": demo.metrics["top1"] >= 85,
            "a CPU gives its score": abs(on_cpu - demo.metrics["top1"]) <= 0.3,
            "the host never waits in a step": not host_waits_in_a_step(data, Path(scratch, "waits")),
        }
    for check, passed in checks.items():
        print(f"{'ok' if passed else 'FAILED'}: {check}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
