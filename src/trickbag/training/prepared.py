"""What the runs of all tasks do alike: decode the data, keep count of what was seen, and save."""

import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ..console import note
from ..data.annotations import AnnotatedIndex
from ..data.dataset import Split, prepare
from ..data.index import Index
from ..data.preprocess import Preprocess
from ..deadline import Deadline
from ..hardware import Hardware
from ..planner import Plan, fit_to_image_count
from ..recipe import Choices
from ..runs.card import Card, Fingerprints, Seen, data_identity
from ..runs.config import save_model
from ..runs.folder import SPLIT
from ..runs.predictor import batched
from ..runs.run import Run, read_seen
from ..runs.split_file import write_split
from ..tasks.memo import FeatureMemo
from .announce import announce


class Prepared:
    """A part of the `Work` protocol."""

    def __init__(
        self,
        choices: Choices,
        index: Index,
        hardware: Hardware,
        deadline: Deadline | None,
        planned: Plan,
        zoom: float,
        teachers: Sequence[Path] = (),
    ) -> None:
        self.choices, self.index, self.hardware, self.planned = choices, index, hardware, planned
        self.memo = FeatureMemo()
        self.known = _already_trained_on(planned, teachers)
        levels = planned.start.card.preprocess.levels if planned.start and planned.start.card else None
        preprocess = Preprocess(choices["size"], choices["resize"], choices["crop_fraction"] or 1.0, levels)
        self.data = data = prepare(index, preprocess, zoom, choices["val_fraction"], deadline, self.known.__contains__)
        self.image_count, self.validation_count, self.test_count = len(data.train), len(data.val), len(data.test)
        fit_to_image_count(choices, planned, self.image_count, hardware)
        self.model = hardware.place(planned.model)
        legend = index.legend if isinstance(index, AnnotatedIndex) else None
        card = Card(data.classes, data.preprocess, task=index.task, legend=legend)
        self.run = Run(Path(), self.model, planned.blueprint, card)

    def announce(self) -> None:
        announce(self.choices, self.data, self.planned)
        for warning in self.warnings():
            note(warning)

    def warnings(self) -> list[str]:
        if self.known and (overlap := self._seen.count_trained(self.data.val.digests + self.data.test.digests)):
            return [
                f"The start or the teacher has learnt {overlap:,} of the scored images: the score will be too high."
            ]
        return []

    def seconds_to_score_an_image(self) -> float:
        some = islice(self.data.val.views(), self.choices["batch_size"])
        views = next(batched(some, self.choices["size"], self.run.pixels_a_batch))
        timings = []
        with self.run.for_many_batches():
            for _ in range(3):
                started = time.monotonic()
                self._rehearse_scoring(views)
                timings.append((time.monotonic() - started) / len(views))
        reading = max(split.store.seconds_to_read_an_image() for split in (self.data.val, self.data.test))
        return sorted(timings)[1] + reading

    def opened(self, folder: Path) -> Run:
        self.run.path = folder
        return self.run

    def save(self, folder: Path) -> None:
        write_split(folder, self.index, self.data, self._seen)
        save_model(folder, self.model, self.run.blueprint, self.run.card)

    def _rehearse_scoring(self, views: np.ndarray) -> None:
        self.run.forward(views)

    def _splits(self) -> Iterator[tuple[str, Split]]:
        return zip(("train", "val", "test"), (self.data.train, self.data.val, self.data.test), strict=True)

    def _training_images(self, at_most: int | None) -> Split:
        return self.data.train.where(np.arange(self.image_count) < at_most) if at_most else self.data.train

    def _this_ranks(self, split: Split) -> Split:
        is_mine = np.zeros(len(split), dtype=bool)
        is_mine[self.hardware.team.share(len(split))] = True
        return split.where(is_mine)

    @cached_property
    def _seen(self) -> Seen:
        return Seen(data_identity(self.index), chain(self.known, self.data.train.digests), self.data.val.digests)

    def _facts(self) -> dict[str, Any]:
        return {
            "classes": self.data.classes,
            "train_images": self.image_count,
            "trained_on": self._seen.count_trained(self.data.val.digests),
            "unreadable": len(self.data.unreadable),
            "leaked": len(self.data.leaked),
        }


def _already_trained_on(planned: Plan, teachers: Sequence[Path]) -> Fingerprints:
    """What a starting run or a teacher was trained on shapes this model too."""
    ancestors = list(teachers)
    if planned.start and planned.start.card:
        ancestors.append(planned.start.path if planned.start.path.is_dir() else planned.start.path.parent)
    return Fingerprints(chain(*(read_seen(path).trained for path in ancestors if (path / SPLIT).exists())))
