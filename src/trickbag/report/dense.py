"""The report of a detection or a segmentation run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ..data.dataset import Dataset
from ..data.index import Index
from ..inference.run import Run
from ..recipe import Recipe
from ..runs.boxes import MIN_SCORE
from ..runs.interpreter import Interpreter
from ..runs.judges import interpreter_for
from .pictures import as_pixels, embed
from .run import PREDICTIONS, write_report
from .spreadsheet import write_csv

_EXAMPLES, BATCH_SHOWN = 6, 8
_SIDE = 520


def write_dense_report(
    folder: Path,
    run: Run,
    *,
    recipe: Recipe,
    metrics: dict[str, Any],
    history: list[dict[str, Any]],
    index: Index,
    data: Dataset,
    findings: Sequence[Any],
    batch: tuple[Tensor, ...],
) -> None:
    """Write report.html, report.json and predictions.csv. `findings` are those of `data.val`."""
    interpreter = interpreter_for(run.metadata)
    tallies = [interpreter.tally(finding) for finding in findings]
    worst_first = np.argsort([-tally.pop("errors") for tally in tallies], kind="stable")
    rows = [{"path": index.relative(sample)} | tally for sample, tally in zip(data.val.samples, tallies, strict=True)]
    write_csv(folder / PREDICTIONS, rows)
    # The two worst, then evenly on to the best, so that the page neither flatters nor frightens.
    last = len(rows) - 1
    ranks = {0, *(round(rank) for rank in np.linspace(min(1, last), last, _EXAMPLES - 1).tolist())}
    shown = worst_first[sorted(ranks)].tolist()
    write_report(
        folder,
        "dense.html",
        recipe=recipe,
        metrics=metrics,
        history=history,
        figures={"examples": [rows[at] for at in shown]},
        network=run.spec.name,
        train_images=len(data.train),
        least_score=MIN_SCORE,
        colours={name: "#" + bytes(interpreter.colour(at)).hex() for at, name in enumerate(run.classes)},
        pictures=[_beside_truth(run, interpreter, data, at) for at in shown],
        batch=[
            _drawn(interpreter, Image.fromarray(pixels), interpreter.from_batch(labels.cpu().numpy()), pixels.shape[:2])
            for pixels, labels in zip(as_pixels(batch[0]), batch[1], strict=True)
        ],
    )


def _beside_truth(run: Run, interpreter: Interpreter, data: Dataset, at: int) -> list[str]:
    sample: Any = data.val.samples[at]
    view = data.val.store.image(data.val.rows[at])
    placement = data.preprocess.placement(sample.shape) * np.tile(view.shape[:2], 2)
    top, left, height, width = placement.round().astype(int)
    image = Image.fromarray(view[top : top + height, left : left + width])
    found = interpreter.confident(interpreter.answer(run.forward(view[None].copy())[0], sample.shape), MIN_SCORE)
    return [_drawn(interpreter, image, answer, sample.shape) for answer in (interpreter.truth(sample), found)]


def _drawn(interpreter: Interpreter, image: Image.Image, answer: np.ndarray, shape: tuple[int, int]) -> str:
    height, width = (max(1, round(side * _SIDE / max(shape))) for side in shape)
    return embed(np.asarray(interpreter.draw(image.resize((width, height)), answer, shape)), _SIDE)
