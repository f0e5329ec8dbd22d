"""A detection or a segmentation run: its plan, its scores and its report."""

from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ..data.annotations import AnnotatedIndex
from ..data.dataset import Split
from ..data.dense_batches import BoxBatches, MaskBatches, dense_zoom
from ..deadline import Deadline
from ..hardware import Hardware
from ..inference.evaluation import refuse_nothing_to_score
from ..planning.dense import plan_dense
from ..recipe import Choices, Recipe
from ..report.dense import BATCH_SHOWN, write_dense_report
from ..runs.judges import interpreter_for
from ..tasks.dense import DenseTask
from ..tasks.detect import Detect
from ..tasks.segment import Segment
from .inventory import Entries
from .source import DataSource
from .work import Score, Work


class DenseWork(Work):
    _task: DenseTask

    def __init__(self, choices: Choices, source: DataSource, hardware: Hardware, deadline: Deadline | None) -> None:
        index = source.index
        assert isinstance(index, AnnotatedIndex)
        planned = plan_dense(choices, index, hardware, deadline)
        super().__init__(choices, source, hardware, deadline, planned, dense_zoom(choices["crop_area"]))
        refuse_nothing_to_score(self.data.val.samples, index, "val")
        self.interpreter = interpreter_for(self.run.metadata)
        self.metric = self.interpreter.metric

    def task(self, recipe: Recipe, deadline: Deadline | None, at_most: int | None = None) -> DenseTask:
        spec, legend = self.run.spec, self.run.metadata.legend
        images = self._training_images(at_most), self.data, recipe, self.hardware.device
        assert spec.head
        if legend:
            masks = MaskBatches(*images, legend, spec.head.strides[0])
            self._task = Segment(self.model, spec, masks, recipe, self.hardware)
        else:
            self._task = Detect(self.model, spec, BoxBatches(*images), recipe, self.hardware)
        return self._task

    def score_on(self, split: Split) -> Score:
        findings = self._findings(split)
        is_finite = all(tensor.isfinite().all() for tensor in self.model.state_dict().values())
        samples = partial(self.interpreter.pseudo_values, findings)
        return Score(self.interpreter.scores(findings), findings, is_finite, samples)

    def write_report(
        self, folder: Path, recipe: Recipe, metrics: dict[str, Any], history: list[dict[str, Any]], findings: Any
    ) -> None:
        write_dense_report(
            folder,
            self.run,
            recipe=recipe,
            metrics=metrics,
            history=history,
            index=self.index,
            data=self.data,
            findings=findings,
            batch=self._task.batch(0, 1, slice(BATCH_SHOWN)),
        )

    def _data_entries(self) -> Entries:
        yield "the classes", ascii((self.data.classes, self.run.metadata.legend)).encode()
        yield from super()._data_entries()

    def _rehearse_scoring(self, views: np.ndarray) -> None:
        self.interpreter.scores(list(map(self.interpreter.finding, self.run.forward(views), self.data.val.samples)))

    def _findings(self, split: Split) -> list[Any]:
        mine = self._this_ranks(split)
        outputs = self.run.outputs(mine.views(), len(mine), "Scoring")
        found = [self.interpreter.finding(output, sample) for output, sample in zip(outputs, mine.samples, strict=True)]
        return list(chain(*self.hardware.world.all_gather(found)))
