"""Short runs against their recorded losses, so that a change which should alter no result is seen to alter none.

After a change that is meant to alter them, record them anew: python tests/training/test_recorded_curves.py
"""

import json
import sys
import tempfile
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))
from pictures import make_classes
from rectangles import make_boxes, make_masks

import trickbag

RECORDED = Path(__file__).with_name("recorded_curves.json")
# Plain SGD in float32: adaptive optimisers and half precision magnify the rounding that differs between CPUs.
STEADY = {"pretrained": False, "optimizer": "sgd", "lr": 0.003, "precision": "float32", "device": "cpu", "epochs": 1}
RUNS = {
    "plain": ("classes", {"model": "sprint16"}),
    "tricks": ("classes", {"model": "test_resnet", "mixup": 0.4, "dropout": 0.2, "reparam": "acnet", "accumulate": 2}),
    "convnext": ("classes", {"model": "test_convnext", "label_smoothing": 0.2, "color_jitter": 0.3}),
    "detection": ("boxes", {"backbone": "sprint16", "head_width": 16, "batch_size": 4, "size": 64}),
    "segmentation": ("masks", {"backbone": "sprint16", "head_width": 16, "batch_size": 4, "size": 64}),
}
DATA = {
    "classes": lambda root: make_classes(root, {"red": 24, "green": 20, "blue": 16}, shape=(40, 48)),
    "boxes": lambda root: make_boxes(root, {"train": 12, "val": 2}),
    "masks": lambda root: make_masks(root, {"train": 12, "val": 2}),
}


def curve(name, folder):
    kind, options = RUNS[name]
    DATA[kind](folder / "data")
    run = trickbag.train(folder / "data", out=folder / "run", **STEADY | {"batch_size": 8, "size": 32} | options)
    return [round(loss, 5) for _, loss in json.loads((run.path / "report.json").read_text())["curves"]["loss"]]


@pytest.mark.parametrize("name", RUNS)
def test_the_losses_are_the_recorded_ones(name, tmp_path):
    # A detector samples its proposals by rank, so rounding can swap one.
    tolerance = 0.05 if name == "detection" else 0.002
    assert curve(name, tmp_path) == pytest.approx(json.loads(RECORDED.read_text())[name], rel=tolerance)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = [f' "{name}": {curve(name, Path(scratch, name))}' for name in RUNS]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
