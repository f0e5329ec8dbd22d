"""The report of a detection or a segmentation run."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from ...data.dataset import Dataset
from ...inference.run import Run
from ...report.pictures import as_pixels, embed
from ...report.run import Report
from .outputs import DenseOutputs

if TYPE_CHECKING:
    from .task import DenseTask

_EXAMPLES, BATCH_SHOWN = 6, 8
_SIDE = 520


def write_dense_report(report: Report, task: "DenseTask", results: Sequence[Any], template: Path) -> None:
    run, data, outputs = task.run, task.data, task.outputs
    scores = [outputs.image_scores(result) for result in results]
    worst_first = np.argsort([-each.pop("errors") for each in scores], kind="stable")
    names = map(task.setup.index.relative, data.val.samples)
    rows = [{"path": name} | each for name, each in zip(names, scores, strict=True)]
    batch = task.batch(0, 1, slice(BATCH_SHOWN))
    # The two worst, then evenly on to the best, so that the page neither flatters nor frightens.
    last = len(rows) - 1
    ranks = {0, *(round(rank) for rank in np.linspace(min(1, last), last, _EXAMPLES - 1).tolist())}
    shown = worst_first[sorted(ranks)].tolist()
    report.write(
        rows,
        [template, Path(__file__).with_name("dense.html")],
        {"examples": [rows[at] for at in shown]},
        head=task.head_title.removeprefix("an "),
        network=run.spec.name,
        train_images=len(data.train),
        min_score=outputs.default_min_score,
        colours={name: "#" + bytes(outputs.colour(at)).hex() for at, name in enumerate(run.classes)},
        pictures=[_beside_truth(run, outputs, data, at) for at in shown],
        batch=[
            _drawn(outputs, Image.fromarray(pixels), outputs.from_batch(labels.cpu().numpy()), pixels.shape[:2])
            for pixels, labels in zip(as_pixels(batch[0]), batch[1], strict=True)
        ],
    )


def _beside_truth(run: Run, outputs: DenseOutputs, data: Dataset, at: int) -> list[str]:
    sample: Any = data.val.samples[at]
    view = data.val.store.image(data.val.rows[at])
    placement = data.preprocess.placement(sample.shape) * np.tile(view.shape[:2], 2)
    top, left, height, width = placement.round().astype(int)
    image = Image.fromarray(view[top : top + height, left : left + width])
    found = outputs.answer(run.forward(view[None].copy())[0], sample.shape, outputs.default_min_score)
    return [_drawn(outputs, image, answer, sample.shape) for answer in (outputs.truth(sample), found)]


def _drawn(outputs: DenseOutputs, image: Image.Image, answer: np.ndarray, shape: tuple[int, int]) -> str:
    height, width = (max(1, round(side * _SIDE / max(shape))) for side in shape)
    return embed(np.asarray(outputs.draw(image.resize((width, height)), answer, shape)), _SIDE)
