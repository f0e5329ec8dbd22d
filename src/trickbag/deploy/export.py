"""Fuse a run, write it as ONNX, and score the written file before it gets its name."""

import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from ..console import note
from ..errors import InputError
from ..inference.onnx import OnnxModel, with_checksum
from ..inference.outputs import Outputs
from ..inference.run import Run
from ..runs.claim import refuse_writing_into
from ..runs.folder import making, partial_files, replacing, weights_digest
from ..runs.locations import remember
from ..tasks import outputs_class
from .conversion import refuse_too_large, to_onnx
from .int8 import int8_attempts
from .run_data import COMPARED_IMAGES, RunData, Scored

_MAX_POINTS_LOST = 1.0
_MIN_AGREEMENT, _MIN_BALANCED_AGREEMENT = 97.0, 95.0
_FLOAT_TOLERANCE = 1e-2
# A large validation set is screened on a subset first, at twice the tolerance, to reject bad quantisation early.
_SCREENING_IMAGES = 2000


class _Export(NamedTuple):
    content: bytes
    result: dict[str, Any]
    source: dict[str, Any]  # The run's own scores.


def export_run(run: Run, target: Path, int8: bool, moved_to: str | os.PathLike[str] | None) -> dict[str, Any]:
    if int8 and (obstacle := outputs_class(run.metadata.task).int8_obstacle):
        raise InputError(f"--int8 cannot apply: {obstacle}. Export without it.")
    refuse_too_large(run)
    data = RunData(run, moved_to)
    if not target.resolve().is_relative_to(run.path.resolve()):
        refuse_writing_into([*run.data_folders, *(data.folders if moved_to else ())], target)
    with making(target.parent):
        tempfile.TemporaryFile(dir=target.parent).close()  # A folder that cannot be written is better found now.
    note("Fusing and converting.")
    content, result, source = (_as_int8 if int8 else _as_float)(to_onnx(run), target, run, data)
    # The checks ran in memory, so a kill can leave a partial file only in this moment. The next export removes it.
    with making(target.parent):
        for left_by_a_kill in partial_files(target.parent, [target.name]):
            left_by_a_kill.unlink()
        with replacing(target) as file:
            file.write_bytes(content)
    remember(weights_digest(run.path).hex(), run.path)
    sources = {f"{name}_source": source[name] for name in (data.outputs.metric, "map50") if name in source}
    return result | sources | {"path": str(target), "bytes": len(content)}


def _as_float(model: onnx.ModelProto, target: Path, run: Run, data: RunData) -> _Export:
    content, recorded = with_checksum(model), data.recorded_scores()
    source = data.score(run, data.val.where(np.arange(len(data.val)) < COMPARED_IMAGES) if recorded else data.val)
    found = data.score(OnnxModel(target, content=content), data.val)
    expected = source.first_outputs
    is_close = np.abs(found.first_outputs - expected).max() <= _FLOAT_TOLERANCE * max(1, np.abs(expected).max())
    if not recorded:  # Both have scored every image.
        is_close &= data.outputs.metric_drop(source.scores, found.scores) <= _MAX_POINTS_LOST
    if not is_close:
        raise InputError(f"ONNX Runtime does not reproduce {run.spec.name}'s outputs, so nothing was written.")
    return _Export(content, found.scores | {"agreement": found.agreement_with(source)[0]}, recorded or source.scores)


def _as_int8(model: onnx.ModelProto, target: Path, run: Run, data: RunData) -> _Export:
    """The first version that loses little enough, and changes few enough answers."""
    source = data.score(run, data.val)
    trials = [(data.val, source, 1)]
    if len(data.val) > 5 * _SCREENING_IMAGES:
        sample = data.some_val(_SCREENING_IMAGES)
        trials.insert(0, (sample, data.score(run, sample), 2))
    for attempt, float_layers in int8_attempts(model, data.training_views):
        content = with_checksum(attempt)
        written = OnnxModel(target, content=content)
        for images, wanted, tolerance in trials:
            found = data.score(written, images)
            if fault := _shortfall(found, wanted, data.outputs, tolerance):
                break
        else:
            facts = {"float_layers": float_layers, "agreement": found.agreement_with(source)[0]}
            return _Export(content, found.scores | facts, source.scores)
        note(f"With {float_layers} layers in float, {fault}.")
    raise InputError(
        f"In int8, even with {float_layers} layers in float, {fault}, so nothing was written. "
        "Export without --int8, or train a network that survives it, such as a ResNet."
    )


def _shortfall(found: Scored, wanted: Scored, outputs: Outputs, tolerance: float) -> str | None:
    """Wrong answers that turn right can hide right ones that turn wrong, and a common class can hide a rare one."""
    lost = {outputs.metric: outputs.metric_drop(wanted.scores, found.scores)}
    if "balanced_accuracy" in found.scores:
        lost["balanced_accuracy"] = wanted.scores["balanced_accuracy"] - found.scores["balanced_accuracy"]
    for name, points in lost.items():
        if points > tolerance * _MAX_POINTS_LOST + 1e-9:
            return f"{name} falls from {wanted.scores[name]:.2f}% to {found.scores[name]:.2f}%"
    overall, balanced = found.agreement_with(wanted)
    if 100 - overall > tolerance * (100 - _MIN_AGREEMENT):
        return f"{100 - overall:.1f}% of the answers change"
    if 100 - balanced > tolerance * (100 - _MIN_BALANCED_AGREEMENT):
        return f"{100 - balanced:.1f}% of an average class's answers change"
    return None
