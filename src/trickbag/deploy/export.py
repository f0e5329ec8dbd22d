"""Fuse a run, write it as ONNX, and score the written file before it gets its name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ..console import note
from ..errors import InputError
from ..runs.folder import replacing
from ..runs.run import Run
from .conversion import refuse_too_large, to_onnx
from .int8 import int8_attempts
from .run_data import COMPARED_IMAGES, RunData
from .runtime import OnnxModel

_MOST_POINTS_LOST = 1.0
_FLOAT_TOLERANCE = 1e-2
# Of a large validation set, a sample shows a collapse. Its noise is well below the extra point.
_SCREENING_IMAGES = 2000
_POINTS_LOST_IN_A_COLLAPSE = 2.0


def export_run(run: Run, target: Path, int8: bool, moved_to: str | os.PathLike[str] | None) -> dict[str, Any]:
    if int8 and run.card.task == "detect":
        raise InputError("--int8 cannot apply: a detector's boxes need more than 256 steps. Export without it.")
    refuse_too_large(run)
    data = RunData(run, moved_to)
    with _making_parents(target), replacing(target) as file:
        file.touch()  # A folder that cannot be written is better found now.
        note("Fusing and converting.")
        model = to_onnx(run)
        result, source = (_write_int8 if int8 else _write_float)(model, file, run, data)
    sources = {f"{name}_source": source[name] for name in (data.metric, "map50") if name in source}
    return result | sources | {"path": str(target), "bytes": target.stat().st_size}


def _write_float(model: onnx.ModelProto, file: Path, run: Run, data: RunData) -> tuple[dict[str, Any], dict[str, Any]]:
    """The file's scores and the run's."""
    onnx.save(model, file)
    recorded = data.recorded_scores()
    first_images = data.val.where(np.arange(len(data.val)) < COMPARED_IMAGES)
    source, expected = data.score(run, first_images if recorded else data.val)
    source = recorded or source
    result, found = data.score(OnnxModel(file), data.val)
    is_close = np.abs(found - expected).max() <= _FLOAT_TOLERANCE * max(1, np.abs(expected).max())
    if run.card.task == "detect":  # Of its outputs, only the scores were compared.
        is_close &= _loses_at_most(_MOST_POINTS_LOST, source[data.metric], result[data.metric])
    if not is_close:
        raise InputError(f"ONNX Runtime does not reproduce {run.blueprint.name}'s outputs, so nothing was written.")
    return result, source


def _write_int8(model: onnx.ModelProto, file: Path, run: Run, data: RunData) -> tuple[dict[str, Any], dict[str, Any]]:
    """The scores of the first version that loses little enough, and the run's."""
    metric, source = data.metric, data.recorded_scores() or data.score(run, data.val).scores
    trials = [(data.val, source[metric], _MOST_POINTS_LOST)]
    if len(data.val) > 5 * _SCREENING_IMAGES:
        sample = data.some_val(_SCREENING_IMAGES)
        trials.insert(0, (sample, data.score(run, sample).scores[metric], _POINTS_LOST_IN_A_COLLAPSE))
    best = 0.0
    for attempt, float_layers in int8_attempts(model, data.training_views):
        onnx.save(attempt, file)
        written = OnnxModel(file)
        for images, wanted, allowed in trials:
            result = data.score(written, images).scores
            if not _loses_at_most(allowed, wanted, result[metric]):
                break
        else:
            return result | {"float_layers": float_layers}, source
        best = max(best, result[metric])
        note(f"With {float_layers} layers in float, int8 scores {result[metric]:.2f}% of {wanted:.2f}%.")
    raise InputError(
        f"In int8 this model falls from {source[metric]:.2f}% to {best:.2f}% at best, so nothing was "
        "written. Export without --int8, or train a network that survives it, such as a ResNet."
    )


def _loses_at_most(points: float, before: float, after: float) -> bool:
    return before - after <= points + 1e-9


@contextmanager
def _making_parents(path: Path) -> Iterator[None]:
    """Those that are still empty at the end are removed again."""
    new = [folder for folder in path.parents if not folder.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for folder in new:
            with suppress(OSError):
                folder.rmdir()
