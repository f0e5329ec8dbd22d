"""Small made-up data sets."""

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

QUICK = {"model": "sprint16", "pretrained": False, "size": 16, "epochs": 1, "batch_size": 8, "device": "cpu"}
COLORS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200), "yellow": (200, 200, 40)}


def noisy(color, rng, shape=(24, 24)):
    return np.clip(rng.normal(color, 25, (*shape, 3)), 0, 255).astype(np.uint8)


def save(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def make_classes(root, counts, seed=0, shape=(24, 24)):
    rng = np.random.default_rng(seed)
    for number, (name, count) in enumerate(counts.items()):
        color = COLORS.get(name, list(COLORS.values())[number % 4])
        for image in range(count):
            save(noisy(color, rng, shape), root / name / f"{image}.png")
    return root


def weights(run):
    return load_file(run.path / "model.safetensors")


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)
