"""What each trick adds to a ResNet-18 step of 32 images at 160 px.

Usage: python benchmarks/trick_costs.py [TRICK...]
"""

import sys
import tempfile
from pathlib import Path

from steps import make_noise, step_seconds

import trickbag
from trickbag.recipe import TRICKS
from trickbag.recipe.table import A_RUN

PLAIN = {"model": "resnet18", "pretrained": False, "size": 160, "batch_size": 32, "optimizer": "sgd", "lr": 1e-3}
PLAIN |= {"flip": False, "crop": False, "ema": False, "label_smoothing": 0, "zero_gamma": False, "start_size": 1}
# Other networks and batch sizes are other steps, and a type that the hardware lacks takes minutes.
ON_REQUEST = {"model", "shake_forward", "shake_backward", "shake_level", "small_stem", "batch_size", "precision"}
ON_REQUEST |= {"compile", "start_size", "freeze", "fit_head", "cache_features"}
STEPS = 4


def main():
    names = sys.argv[1:] or [name for name, trick in TRICKS.items() if trick.option not in ON_REQUEST]
    with tempfile.TemporaryDirectory() as scratch:
        data = make_noise(Path(scratch, "data"), 64, (200, 260))
        teacher = trickbag.train(data, out=Path(scratch, "teacher"), epochs=1, **PLAIN).path

        def seconds(**options):
            # The least, since whatever else the machine does only adds.
            return min(step_seconds(data, STEPS, **PLAIN | options)[1:])

        plain, costs = [], {}
        for number, name in enumerate(names):
            if number % 6 == 0:
                plain.append(seconds())
            trick = TRICKS[name]
            options = {"crop": True} if trick.option == "shift" else {}
            options |= {key: value for key, value in trick.needs.items() if key not in ("model", "size")}
            value = trick.off if name == "winograd" else teacher if trick.on == A_RUN else trick.on
            costs["no winograd" if name == "winograd" else name] = (
                seconds(**options | {trick.option: value}) / plain[-1]
            )
    print(f"A plain step: {min(plain) * 1000:.0f} to {max(plain) * 1000:.0f} ms\n\n| Trick | Adds |\n|---|---|")
    for name, cost in costs.items():
        print(f"| {name} | {cost - 1:+.0%} |")


if __name__ == "__main__":
    main()
