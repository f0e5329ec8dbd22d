"""What a run needs from its kind of task. Checkpoints, time budgets, ranks and studies are the same for all."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from ..console import note
from ..data.annotations import AnnotatedIndex
from ..data.dataset import Split, as_views
from ..data.preprocess import Preprocess
from ..deadline import Deadline
from ..hardware import Hardware
from ..inference.predictor import batched
from ..inference.run import Run
from ..planning.plan import Plan, fit_to_image_count
from ..randomness import stream
from ..recipe import Choices, Recipe
from ..runs.config import save_model
from ..runs.folder import SPLIT, weights_digest
from ..runs.metadata import Fingerprints, Metadata, SeenImages, data_identity
from ..runs.split_file import read_seen, write_split
from ..tasks.memo import FeatureMemo
from .announce import announce
from .guards import diverged
from .inventory import Entries
from .loop import Task
from .source import DataSource

_MIN_COMPARED, _MAX_COMPARED = 100, 1000
_POINTS_OF_NOISE = 0.5


@dataclass(frozen=True)
class Score:
    """On the validation images."""

    metrics: dict[str, Any]
    findings: Any  # What the network made of each image, for the report.
    is_finite: bool
    # For a study's intervals: values whose mean is the headline score, and which vary as it would on other images.
    # One for each validation image, or jackknife pseudo-values of blocks of them; in the same order in every run.
    samples: Callable[[], list[float]]
    groups: list[str | None] | None = None  # Samples of one group are not independent.


class Work(ABC):
    """Making one builds the network and settles every choice, for which it decodes the data too.

    Only the leader calls `save` and `write_report`; all ranks call the rest.
    """

    metric: str  # The headline score's name among the metrics.

    def __init__(
        self,
        choices: Choices,
        source: DataSource,
        hardware: Hardware,
        deadline: Deadline | None,
        planned: Plan,
        zoom: float,
        teacher: Path | None = None,
    ) -> None:
        self.choices, self.source, self.hardware, self.planned = choices, source, hardware, planned
        self.index, self.teacher_folder = source.index, teacher
        self.features = FeatureMemo()  # A study gives all its runs the same one.
        self.known = _already_trained_on(planned, teacher)
        levels = planned.start.metadata.preprocess.levels if planned.start and planned.start.metadata else None
        preprocess = Preprocess(choices["size"], choices["resize"], choices["crop_fraction"] or 1.0, levels)
        self.data = source.prepare(preprocess, zoom, choices["val_fraction"], self.known, deadline)
        self.image_count = len(self.data.train)
        new_share = 1 - self.known.count(self.data.train.digests) / self.image_count if self.known else 1
        fit_to_image_count(choices, planned, self.image_count, hardware, new_share)
        self._zoom, self._start = zoom, copy.deepcopy(planned.model.state_dict()) if planned.epochs_to_recover else {}
        self.model = hardware.place(planned.model)
        legend = self.index.legend if isinstance(self.index, AnnotatedIndex) else None
        metadata = Metadata(
            self.data.classes,
            self.data.preprocess,
            1.0,
            self.index.task,
            legend,
            choices["masks"],
            choices["ignore"] or (),
        )
        self.run = Run(Path(), self.model, planned.spec, metadata)

    @abstractmethod
    def task(self, recipe: Recipe, deadline: Deadline | None, at_most: int | None = None) -> Task:
        """With `at_most`, on only so many of the training images, to time a few steps."""

    @abstractmethod
    def score_on(self, split: Split) -> Score:
        """Each image is scored once, over all ranks."""

    @abstractmethod
    def write_report(
        self, folder: Path, recipe: Recipe, metrics: dict[str, Any], history: list[dict[str, Any]], findings: Any
    ) -> None: ...

    def validate(self) -> Score:
        return self.score_on(self.data.val)

    @property
    def images_to_compare(self) -> int:
        """How many training images `keep_the_better` scores twice."""
        return min(self.image_count, max(_MIN_COMPARED, min(len(self.data.val), _MAX_COMPARED))) if self._start else 0

    def keep_the_better(self, epochs: float) -> None:
        """Put the starting weights back if a short run has made them worse. Training images decide."""
        if epochs >= self.planned.epochs_to_recover:
            return
        chosen = stream(0, "comparison").permutation(self.image_count) < self.images_to_compare
        images, trained = (
            as_views(self.data.train.where(chosen), self.data.preprocess, self._zoom),
            copy.deepcopy(self.model.state_dict()),
        )
        after = self.score_on(images).metrics[self.metric]
        self.model.load_state_dict(self._start)
        before = self.score_on(images).metrics[self.metric]
        if before > after + _POINTS_OF_NOISE:
            note(f"Keeping the starting weights: on training images the score fell from {before:.1f} to {after:.1f}.")
        else:
            self.model.load_state_dict(trained)

    def announce(self) -> None:
        announce(self.choices, self.data, self.planned)
        for warning in self.warnings():
            note(warning)

    def warnings(self) -> list[str]:
        """What makes the score misleading."""
        if self.known and (overlap := self._seen.count_trained(self.data.val.digests + self.data.test.digests)):
            return [
                f"The start or the teacher has learnt {overlap:,} of the scored images: the score will be too high."
            ]
        return []

    def inventory(self) -> Entries:
        if self.teacher_folder:
            yield "the teacher", weights_digest(self.teacher_folder)
        yield from self._data_entries()

    def data_checksum(self) -> int:
        """Of the images, their labels and the split."""
        return self.source.checksum(self._data_entries())

    def seconds_to_score_an_image(self) -> float:
        """Measured, on one rank."""
        some = islice(self.data.val.views(), self.choices["batch_size"])
        views = next(batched(some, self.choices["size"], self.run.pixels_per_batch))
        timings = []
        with self.run.for_many_batches():
            for _ in range(3):
                started = time.monotonic()
                self._rehearse_scoring(views)
                timings.append((time.monotonic() - started) / len(views))
        reading = max(split.store.seconds_to_read_an_image() for split in (self.data.val, self.data.test))
        return median(timings) + reading

    def score(self, with_test: bool) -> Score:
        """Of the trained model."""
        score = self.validate()
        if not score.is_finite:
            raise diverged("the network's values are not finite", self.choices["lr"])
        test = self.score_on(self.data.test).metrics if with_test and len(self.data.test) else {}
        return replace(score, metrics=score.metrics | {f"test_{name}": value for name, value in test.items()})

    def conclude(self, score: Score) -> dict[str, Any]:
        """Make the model ready to be saved. Returns the facts that go beside its scores."""
        return {
            "classes": self.data.classes,
            "train_images": self.image_count,
            "trained_on": self._seen.count_trained(self.data.val.digests),
            "unreadable": len(self.data.unreadable),
            "leaked": len(self.data.leaked),
        }

    def save(self, folder: Path) -> None:
        write_split(folder, self.index, self.data, self._seen)
        save_model(folder, self.model, self.run.spec, self.run.metadata)

    def _rehearse_scoring(self, views: np.ndarray) -> None:
        self.run.forward(views)

    def _data_entries(self) -> Entries:
        for name, split in (("train", self.data.train), ("val", self.data.val), ("test", self.data.test)):
            for sample, digest in zip(split.samples, split.digests, strict=True):
                yield self.index.relative(sample), digest + sample.checksum_input(name)

    def _training_images(self, at_most: int | None) -> Split:
        return self.data.train.where(np.arange(self.image_count) < at_most) if at_most else self.data.train

    def _this_ranks(self, split: Split) -> Split:
        is_mine = np.zeros(len(split), dtype=bool)
        is_mine[self.hardware.world.shard(len(split))] = True
        return split.where(is_mine)

    @cached_property
    def _seen(self) -> SeenImages:
        return SeenImages(data_identity(self.index), chain(self.known, self.data.train.digests), self.data.val.digests)


def _already_trained_on(planned: Plan, teacher: Path | None) -> Fingerprints:
    """What a starting run or a teacher was trained on shapes this model too."""
    ancestors = [teacher] if teacher else []
    if planned.start and planned.start.metadata:
        ancestors.append(planned.start.path if planned.start.path.is_dir() else planned.start.path.parent)
    return Fingerprints(chain(*(read_seen(path).trained for path in ancestors if (path / SPLIT).exists())))
