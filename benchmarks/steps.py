"""Time the steps of a real run."""

import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

import trickbag


def make_noise(root, count, shape):
    rng = np.random.default_rng(0)
    for split, total in (("train", count), ("val", 2)):
        for number in range(total):
            path = Path(root, split, str(number % 2), f"{number}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(*shape, 3), dtype=np.uint8)).save(path)
    return Path(root)


def step_seconds(data, steps, between=lambda: None, **options):
    """The seconds of each of `steps` steps, spread evenly over the schedule, with their batches' making."""
    seconds = []

    def pace(*_):
        for step in range(steps):
            started = time.perf_counter()
            yield step / steps, (step + 1) / steps
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
            between()

    with tempfile.TemporaryDirectory() as out, mock.patch("trickbag.training.fit.fixed_pace", pace):
        trickbag.train(data, out=out, epochs=100, validate_every=0, **options)
    return seconds
