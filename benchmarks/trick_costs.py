"""What each trick adds to a ResNet-18 step of 32 images at 160 px.

Usage: python benchmarks/trick_costs.py [TRICK...]
"""

import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

import torch
from steps import make_noise, step_seconds

import trickbag
from trickbag.recipe import TRICKS
from trickbag.recipe.table import A_RUN

PLAIN = {"model": "resnet18", "pretrained": False, "size": 160, "batch_size": 32, "optimizer": "sgd", "lr": 1e-3}
PLAIN |= {"flip": False, "crop": False, "ema": False, "label_smoothing": 0, "zero_gamma": False, "start_size": 1}
# Other networks and batch sizes are other steps, and a type that the hardware lacks takes minutes.
ON_REQUEST = {"model", "shake_forward", "shake_backward", "shake_level", "small_stem", "batch_size", "precision"}
ON_REQUEST |= {"compile", "start_size", "freeze", "fit_head", "cache_features"}
STEPS = 3


def yardstick():
    """A fixed piece of training, timed between steps, since a shared machine's speed drifts by a tenth."""
    model = trickbag.create_model("resnet18").to(memory_format=torch.channels_last)
    images = torch.randn(16, 3, 160, 160).contiguous(memory_format=torch.channels_last)

    def seconds():
        started = time.perf_counter()
        with trickbag.tricks.winograd(model):
            model(images).sum().backward()
        return time.perf_counter() - started

    return seconds


def options_for(name, teacher):
    trick = TRICKS[name]
    if name == "gradient-accumulation":  # Two parts, each as large as the plain batch.
        return {"accumulate": 2, "batch_size": 64}
    options = {key: value for key, value in trick.needs.items() if key not in ("model", "size")}
    value = trick.off if name == "winograd" else teacher if trick.on == A_RUN else trick.on
    return options | {trick.option: value} | ({"crop": True} if name == "shift" else {})


def main():
    names = sys.argv[1:] or [name for name, trick in TRICKS.items() if trick.option not in ON_REQUEST]
    measure = yardstick()
    with tempfile.TemporaryDirectory() as scratch:
        data = make_noise(Path(scratch, "data"), 64, (200, 260))
        teacher = trickbag.train(data, out=Path(scratch, "teacher"), epochs=1, **PLAIN).path

        def cost(options, steps=STEPS):
            """An image's, in yardsticks. The first step is left out."""
            marks, options = [], PLAIN | options
            seconds = step_seconds(data, steps + 1, lambda: marks.append(measure()), **options)[1:]
            ratios = [step / fmean(around) for step, around in zip(seconds, pairwise(marks), strict=True)]
            return median(ratios) / options["batch_size"]

        plain = cost({}, 3 * STEPS)
        print("| Trick | Adds |\n|---|---|")
        for name in names:
            title = "no winograd" if name == "winograd" else name
            print(f"| {title} | {cost(options_for(name, teacher)) / plain - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
