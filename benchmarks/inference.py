"""One image through a run of a timm network: timm's own fusion in PyTorch, against trickbag's ONNX files.

Usage: python benchmarks/inference.py RUN
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch

import trickbag


def main():
    run = trickbag.load(sys.argv[1], device="cpu")
    view = np.random.default_rng(0).integers(256, size=(1, *run.metadata.preprocess.size, 3), dtype=np.uint8)
    fused = timm.utils.reparameterize_model(timm.create_model(f"local-dir:{run.path}", pretrained=True).eval())
    image = torch.randn(1, 3, *run.metadata.preprocess.size)
    last = timm.utils.reparameterize_model(fused).to(memory_format=torch.channels_last)
    calls = {
        "PyTorch, timm's fusion": lambda: fused(image),
        "the same, channels-last": lambda: last(image.contiguous(memory_format=torch.channels_last)),
    }
    files = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("float", "int8"):
            files[name] = trickbag.export(run, out=Path(scratch, f"{name}.onnx"), int8=name == "int8")
            model = trickbag.load(files[name]["path"])
            calls[name] = lambda model=model: model.forward(view)

    seconds = {name: [] for name in calls}
    with torch.no_grad():
        for _ in range(5):  # In turns, so that a busy machine slows all alike.
            for name, call in calls.items():
                time.sleep(0.3)  # Until the last one's threads have stopped spinning.
                for _ in range(30):
                    started = time.perf_counter()
                    call()
                    seconds[name].append(time.perf_counter() - started)
    print("| Model | ms | Top-1 | MB | Layers in float |\n|---|---|---|---|---|")
    for name, own in seconds.items():
        file = files.get(name)
        facts = (
            f"{file['top1']:.2f} | {file['bytes'] / 1e6:.1f} | {file.get('float_layers', 'all')}" if file else " | |"
        )
        print(f"| {name} | {1000 * statistics.median(own):.2f} | {facts} |")


if __name__ == "__main__":
    main()
