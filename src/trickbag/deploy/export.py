"""Fuse a run, write it as ONNX, and score the written file before it gets its name."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx

from ..console import note
from ..data.dataset import Split, read_split, report_unreadable
from ..data.index import Sample
from ..errors import InputError
from ..randomness import stream
from ..runs.classifier import Classifier
from ..runs.metrics import scores
from ..runs.run import Run
from .graph import to_onnx
from .int8 import int8_attempts
from .runtime import OnnxClassifier

_CALIBRATION_IMAGES = 256
_MOST_POINTS_LOST = 1.0
_FLOAT_TOLERANCE = 1e-2


def export_run(run: Run, target: Path, int8: bool, root: Path | None) -> dict[str, Any]:
    root = root or Path(run.split["root"])
    val = _images(run, root, "val")
    labels = val.labels(run.classes)

    def logits(model: Classifier, title: str) -> np.ndarray:
        return model.logits(val.views(), len(val), title)

    expected = logits(run, "Scoring the run")
    source_top1 = scores(expected, labels)["top1"]
    extra = {}
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".trickbag-", dir=target.parent) as scratch:
        written = float_file = Path(scratch, "float.onnx")
        note("Fusing and converting.")
        onnx.save(to_onnx(run, run.fused()), float_file)
        if int8:
            written = Path(scratch, "int8.onnx")
            calibration = np.stack(list(_images(run, root, "train", _CALIBRATION_IMAGES).views()))
            best = 0.0
            for float_layers in int8_attempts(float_file, written, calibration):
                result = scores(logits(OnnxClassifier(written), "Scoring the file"), labels)
                best, extra = max(best, result["top1"]), {"float_layers": float_layers}
                if source_top1 - result["top1"] <= _MOST_POINTS_LOST + 1e-9:
                    break
                note(f"With {float_layers} layers in float, int8 scores {result['top1']:.2f}% of {source_top1:.2f}%.")
            else:
                raise InputError(
                    f"In int8 this model falls from {source_top1:.2f}% to {best:.2f}% at best, so nothing was "
                    "written. Export without --int8, or train a network that survives it, such as a ResNet."
                )
        else:
            found = logits(OnnxClassifier(written), "Scoring the file")
            if not np.abs(found - expected).max() <= _FLOAT_TOLERANCE * max(1, np.abs(expected).max()):
                raise InputError(
                    f"ONNX Runtime does not reproduce {run.blueprint.name}'s outputs, so nothing was written."
                )
            result = scores(found, labels)
        written.replace(target)
    return result | extra | {"path": str(target), "top1_source": source_top1, "bytes": target.stat().st_size}


def _images(run: Run, root: Path, split: str, at_most: int | None = None) -> Split:
    listed = list(run.split[split].items())
    if at_most:
        listed = [listed[place] for place in stream(0, "calibration").permutation(len(listed))[:at_most]]
    samples = [Sample(os.fspath(root / path), label, None, None) for path, label in listed]
    found = read_split(samples, run.card.preprocess, None, f"Caching {split} images")
    if not len(found):
        raise InputError(
            f"The run's {split} images are no longer in {root}, and export needs them. Say where they are with --data."
        )
    report_unreadable(list(found.store.unreadable.values()))
    return found
