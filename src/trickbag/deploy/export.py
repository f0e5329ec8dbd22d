"""Fuse a run, write it as ONNX, and score the written file before it gets its name."""

import os
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx

from ..console import note
from ..data.dataset import Split, read_split, report_unreadable
from ..data.index import Index, Sample
from ..data.layouts import read_index
from ..errors import InputError
from ..randomness import stream
from ..runs.evaluation import refuse_unknown_classes
from ..runs.judges import judge_for
from ..runs.predictor import Predictor
from ..runs.run import Run
from .graph import to_onnx
from .int8 import int8_attempts
from .runtime import OnnxModel

_CALIBRATION_IMAGES = 256
_MOST_POINTS_LOST = 1.0
_FLOAT_TOLERANCE = 1e-2
_PROBED_VALUES = 20_000_000


def export_run(run: Run, target: Path, int8: bool, data: str | os.PathLike[str] | None) -> dict[str, Any]:
    if int8 and run.card.task == "detect":
        raise InputError("--int8 cannot apply: a detector's boxes need more than 256 steps. Export without it.")
    index = _runs_data(run, data)
    val, judge = _images(run, index, "val"), judge_for(run.card, index)
    metric = judge.metric

    def score(model: Predictor, title: str) -> tuple[dict[str, Any], np.ndarray]:
        """With as many of the outputs as memory allows; of boxes only the scores, as near ties may change places."""
        findings: list[Any] = []
        probes: list[Any] = []
        for output, sample in zip(model.outputs(val.views(), len(val), title), val.samples, strict=True):
            findings.append(judge.finding(output, sample))
            if len(probes) * output.size < _PROBED_VALUES:
                probes.append(output[:, 4].mean() if run.card.task == "detect" else output)
        return judge.scores(findings), np.array(probes)

    source, expected = score(run, "Scoring the run")
    extra = {f"{name}_source": source[name] for name in (metric, "map50") if name in source}
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".trickbag-", dir=target.parent) as scratch:
        written = float_file = Path(scratch, "float.onnx")
        note("Fusing and converting.")
        onnx.save(to_onnx(run, run.fused()), float_file)
        if int8:
            written = Path(scratch, "int8.onnx")
            calibration = np.stack(list(_images(run, index, "train", _CALIBRATION_IMAGES).views()))
            best = 0.0
            for float_layers in int8_attempts(float_file, written, calibration):
                result, _ = score(OnnxModel(written), "Scoring the file")
                best, extra["float_layers"] = max(best, result[metric]), float_layers
                if source[metric] - result[metric] <= _MOST_POINTS_LOST + 1e-9:
                    break
                note(
                    f"With {float_layers} layers in float, int8 scores {result[metric]:.2f}% of {source[metric]:.2f}%."
                )
            else:
                raise InputError(
                    f"In int8 this model falls from {source[metric]:.2f}% to {best:.2f}% at best, so nothing was "
                    "written. Export without --int8, or train a network that survives it, such as a ResNet."
                )
        else:
            result, found = score(OnnxModel(written), "Scoring the file")
            is_close = np.abs(found - expected).max() <= _FLOAT_TOLERANCE * max(1, np.abs(expected).max())
            if not is_close or (run.card.task == "detect" and source[metric] - result[metric] > _MOST_POINTS_LOST):
                raise InputError(
                    f"ONNX Runtime does not reproduce {run.blueprint.name}'s outputs, so nothing was written."
                )
        written.replace(target)
    return result | extra | {"path": str(target), "bytes": target.stat().st_size}


def _runs_data(run: Run, data: str | os.PathLike[str] | None) -> Index:
    """Boxes and masks are read again. A classifier's labels are in the run folder."""
    root = Path(run.split["root"])
    if data or (run.card.task != "classify" and root.is_dir()):
        return read_index(data or root, run.card.task, run.card.legend)
    return Index(root, root.name, [], run.classes, {})


def _samples(run: Run, index: Index, split: str) -> Iterator[Sample]:
    listed = run.split[split]
    if run.card.task == "classify":
        return (Sample(os.fspath(index.root / path), label) for path, label in listed.items())
    return iter({name: sample for sample in index.samples if (name := index.relative(sample)) in listed}.values())


def _images(run: Run, index: Index, split: str, at_most: int | None = None) -> Split:
    samples = list(_samples(run, index, split))
    if at_most:
        samples = [samples[place] for place in stream(0, "calibration").permutation(len(samples))[:at_most]]
    refuse_unknown_classes(run, samples)
    found = read_split(samples, run.card.preprocess, None, f"Caching {split} images")
    if not len(found):
        raise InputError(
            f"The run's {split} images are no longer in {index.root}, and export needs them. "
            "Say where they are with --data."
        )
    report_unreadable(list(found.store.unreadable.values()))
    return found
