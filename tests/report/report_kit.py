"""Made-up runs and studies to report on."""

from pathlib import Path

import numpy as np
import torch

from trickbag.data.cache.store import ImageStore
from trickbag.data.dataset import Dataset, Split
from trickbag.data.index import Index, Sample
from trickbag.data.preprocess import Preprocess
from trickbag.inference.run import Run
from trickbag.models.spec import ModelSpec
from trickbag.recipe import Recipe
from trickbag.report.run import Report
from trickbag.runs.metadata import Metadata
from trickbag.tasks.classification.outputs import Labels, scores
from trickbag.tasks.classification.report import write_classification_report
from trickbag.tricks import smooth_labels

AWKWARD = ["<script>", "</script>", "=1+1", "$x$", '"><img src=x onerror=alert(1)>', "{{ 7 }}", "猫", "قطة", "w" * 150]
ROOT = "/home/someone/private"
SIDE = 32


def logits_for(predicted, class_count, margins=4.0):
    logits = np.zeros((len(predicted), class_count), dtype=np.float32)
    logits[np.arange(len(predicted)), predicted] = margins
    return logits


def write_report(folder, classes, labels, logits, *, history=None, curve=None, targets=None, metrics=None, **options):
    """The report of an untrained network on pictures of noise, with the given answers."""
    count, preprocess = len(labels), Preprocess((SIDE, SIDE))
    samples = [Sample(f"{ROOT}/data/{label}/{number}.png", classes[label]) for number, label in enumerate(labels)]
    pixels = np.random.default_rng(0).integers(256, size=(4 * SIDE**2, 3), dtype=np.uint8)
    store = ImageStore(pixels, np.arange(4) * SIDE**2, np.full((4, 2), SIDE), [], None, {}, [])
    split = Split(samples, store, np.arange(count) % 4)
    data = Dataset(classes, preprocess, split, split, split.where([]), [], [])

    torch.manual_seed(0)
    spec = ModelSpec("sprint16", (0.5,) * 3, (0.25,) * 3)
    run = Run(folder, spec.build(len(classes), preprocess.size), spec, Metadata(classes, preprocess))
    if targets is None:
        targets = smooth_labels(torch.tensor(labels[:20]), len(classes), 0)
    folder.mkdir(parents=True, exist_ok=True)
    history = history or [{"epoch": 1.0, "lr": 0.1, "loss": 0.7, "val_top1": 50.0}]
    report = Report(
        folder,
        Recipe(**{"model": "sprint16", "size": preprocess.size} | options),
        scores(logits, np.array(labels)) | {"seconds": 12.3} | (metrics or {}),
        history,
        curve or [(row["epoch"], row["loss"], row["lr"]) for row in history],
        Labels,
    )
    batch, index = (torch.rand(len(targets), 3, SIDE, SIDE), targets), Index(Path(ROOT, "data"), "data", [], [], {})
    write_classification_report(report, run, index, data, logits, batch)
    return folder / "report.html"


def write_noisy_report(folder, classes, image_count, **options):
    """A third of the answers are wrong, most often for a neighbouring class."""
    rng = np.random.default_rng(0)
    labels = np.arange(image_count) % len(classes)
    shifts = rng.zipf(1.5, image_count) % len(classes) * rng.choice([-1, 0, 0, 0, 0, 1], image_count)
    logits = logits_for((labels + shifts) % len(classes), len(classes), rng.uniform(1, 9, image_count))
    return write_report(folder, classes, labels.tolist(), logits, **options)


def effect(name, delta, reach, **fields):
    low, high = delta - reach, delta + reach
    verdict = "helps" if low > 0 else "hurts" if high < 0 else "inconclusive"
    return {
        "name": name,
        "with": f"--{name}",
        "without": f"--no-{name}",
        "delta": delta,
        "low": low,
        "high": high,
        "verdict": verdict,
        "seconds": 1.2,
        "score_with": 80 + delta,
        "score_without": 80.0,
        "seconds_with": 31.0,
        "seconds_without": 29.8,
        "scores_with": [79 + delta, 81 + delta],
        "scores_without": [79.5, 80.5],
        "diverged": 0,
        "to_settle": "About 12 seeds would settle it." if verdict == "inconclusive" else None,
        "paper": None,
    } | fields


def study(effects, **fields):
    return {
        "data": "flowers",
        "metric": "top1",
        "ladder": None,
        "seeds": 2,
        "images": 1101,
        "runs": 40,
        "confidence": 95,
        "seconds": 812.3,
        "base": {"options": ["--model resnet18", "--epochs 4"]},
        "effects": effects,
        "notes": ["teacher: The teacher has learnt 3 of the scored images."],
        "skipped": [{"name": "zero-gamma", "reason": "The network is pretrained."}],
        "best": {
            "changes": ["--mixup 0.2"],
            "seeds": [5, 6],
            "scores": [90.5, 91.5],
            "score": 91.0,
            "test_score": None,
        },
    } | fields
