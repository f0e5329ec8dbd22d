"""The images that a run was trained and validated on, and any model's score on them."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data.dataset import Split, read_split, report_unreadable
from ..data.index import Index, Sample, evenly_spaced
from ..data.readers import read_index
from ..errors import InputError
from ..inference.evaluation import refuse_unknown_classes
from ..inference.outputs import outputs_for
from ..inference.predictor import Predictor
from ..inference.run import Run
from ..randomness import stream
from ..runs.folder import METRICS, WEIGHTS
from ..tasks import outputs_class

COMPARED_IMAGES = 32


class Scored(NamedTuple):
    scores: dict[str, Any]
    first_outputs: np.ndarray
    answers: list[np.ndarray]  # Each image's `Outputs.decisions`.

    def agreement_with(self, other: "Scored") -> tuple[float, float]:
        """The percentage of `other`'s answers that these repeat, and its mean over the classes."""
        ours, theirs = np.concatenate(self.answers[: len(other.answers)]), np.concatenate(other.answers)
        counts, equal = np.bincount(theirs), np.bincount(theirs, ours == theirs)
        return 100 * float(equal.sum() / counts.sum()), 100 * float((equal[counts > 0] / counts[counts > 0]).mean())


class RunData:
    def __init__(self, run: Run, moved_to: str | os.PathLike[str] | None) -> None:
        self._run, root = run, Path(moved_to or run.split["root"])
        self._has_labels = outputs_class(run.metadata.task).labels_fit_split_file
        # Files with plain labels are found from split.json alone, which also serves the images of a CSV.
        is_read_again = moved_to or root.is_file() or (root.is_dir() and not self._has_labels)
        listed = Index(root, root.name, [], run.classes)
        self._index = read_index(root, run.metadata.data_options, run.metadata.legend) if is_read_again else listed
        self.folders, self.outputs = self._index.folders, outputs_for(run.metadata, self._index)
        self.val = self._read("val", list(run.split["val"]))

    def training_views(self, at_most: int) -> np.ndarray:
        names = list(self._run.split["train"])
        chosen = [names[place] for place in stream(0, "calibration").permutation(len(names))[:at_most]]
        return np.stack(list(self._read("train", chosen).views()))

    def some_val(self, at_most: int) -> Split:
        """Of each class its share, so that a collapse onto one class cannot pass."""
        by_class = np.argsort([sample.label for sample in self.val.samples], kind="stable")
        return self.val.where(np.isin(np.arange(len(self.val)), evenly_spaced(by_class.tolist(), at_most)))

    def score(self, model: Predictor, images: Split) -> Scored:
        title = "Scoring the run" if model is self._run else "Scoring the file"
        results, answers, first = [], [], list[np.ndarray]()
        for output, sample in zip(model.run_batches(images.views(), len(images), title), images.samples, strict=True):
            results.append(self.outputs.compare(output, sample))
            answers.append(self.outputs.decisions(output))
            if len(first) < COMPARED_IMAGES:
                first.append(self.outputs.stable_values(output))
        return Scored(self.outputs.scores(results), np.array(first), answers)

    def recorded_scores(self) -> dict[str, Any] | None:
        """The scores from the end of training, unless the weights, the pictures or the labels may have changed."""
        run = self._run
        if not self._has_labels or not (run.path / METRICS).exists():
            return None
        if (run.path / WEIGHTS).stat().st_mtime_ns > (run.path / METRICS).stat().st_mtime_ns:
            return None
        are_same_pictures = run.seen.validated.count(self.val.digests) == len(self.val) == run.metrics["images"]
        return run.metrics if are_same_pictures else None

    def _read(self, split: str, names: list[str]) -> Split:
        run, index = self._run, self._index
        by_name = {index.relative(sample): sample for sample in index.samples}
        if self._has_labels:
            found_here = (by_name.get(name) or Sample(os.fspath(index.root / name), "") for name in names)
            samples = [
                replace(sample, label=run.split[split][name]) for name, sample in zip(names, found_here, strict=True)
            ]
        else:
            samples = [by_name[name] for name in names if name in by_name]
        refuse_unknown_classes(run, samples)
        found = read_split(samples, run.metadata.preprocess, None, f"Caching {split} images")
        if not len(found):
            raise InputError(
                f"The run's {split} images are no longer in {index.root}, and export needs them. "
                "Say where they are with --data."
            )
        report_unreadable(list(found.store.unreadable.values()))
        return found
