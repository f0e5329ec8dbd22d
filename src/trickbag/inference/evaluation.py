"""Score a model on labelled data."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..console import note
from ..data.dataset import has_validation, report_unreadable, training_pool
from ..data.decode import Unreadable
from ..data.index import Index, Sample, split_named
from ..errors import InputError, some_of
from ..runs.folder import SPLIT, read_json
from ..runs.metadata import Fingerprints, data_identity
from .outputs import outputs_for
from .predictor import Predictor


def score(model: Predictor, index: Index, split: str | None = None) -> dict[str, Any]:
    name = (split_named(split) or split.lower()) if split else _default_split(model, index)
    if name not in ("train", "val", "test", "all"):
        raise InputError(f"--split must be train, val, test or all, not {split!r}.")
    samples, wanted = _select(model, index, name)
    refuse_unknown_classes(model, samples)

    scored: list[Sample] = []
    digests: list[bytes] = []
    unreadable: list[str] = []

    def views() -> Iterator[np.ndarray]:
        pictures = model.metadata.preprocess.read([sample.image for sample in samples])
        for sample, picture in zip(samples, pictures, strict=True):
            if isinstance(picture, Unreadable):
                unreadable.append(str(picture))
            elif wanted is None or picture.digest in wanted:
                scored.append(sample)
                digests.append(picture.digest)
                yield picture.pixels

    outputs = outputs_for(model.metadata, index)
    found = model.run_batches(views(), min(len(samples), len(wanted or samples)), "Scoring")
    results = [outputs.compare(output, scored[at]) for at, output in enumerate(found)]
    lost = len(wanted) - len(Fingerprints(digests)) if wanted and not index.excluded else 0
    if not split and wanted and lost > len(wanted) / 2:
        note("These files have the names of the run's own, but other pictures: scoring them all.")
        return score(model, index, "test" if _has_test(index) else "all")
    report_unreadable(unreadable)
    if name == "val" and lost and scored:
        note(f"{lost:,} of the pictures that the run held out are changed or gone: scoring the others.")
    if not scored:
        raise InputError(f"{index.root} has no readable image in a {name} split. --split all scores every image.")
    refuse_nothing_to_score(scored, index, name)
    return outputs.scores(results) | {
        "split": name,
        "trained_on": model.seen.trained.count(digests) if model.seen else None,
        "unreadable": len(unreadable),
        "classes": model.classes,
    }


def refuse_unknown_classes(model: Predictor, samples: list[Sample]) -> None:
    if strangers := sorted({label for sample in samples for label in sample.labels} - {*model.classes}):
        raise InputError(
            f"The model does not know the class {some_of(strangers)}. Its classes are {some_of(model.classes, 10)}."
        )


def refuse_nothing_to_score(samples: list[Sample], index: Index, split: str) -> None:
    if not any(sample.can_be_scored for sample in samples):
        raise InputError(
            f"The {split} split of {index.root} has no label that is scored. "
            "Add some that are not difficult, crowds or ignored."
        )


def _default_split(model: Predictor, index: Index) -> str:
    if has_validation(index) or (model.seen and data_identity(index) == model.seen.data):
        return "val"
    return "test" if _has_test(index) else "all"


def _has_test(index: Index) -> bool:
    return any(sample.split == "test" for sample in index.samples)


def _select(model: Predictor, index: Index, name: str) -> tuple[list[Sample], Fingerprints | None]:
    """The files to read and, where the split is the run's own, the pictures among them that belong to it."""
    if name == "all":
        return index.samples, None
    if model.seen and not has_validation(index):
        if name == "val":
            note("The data has no validation split: scoring the images that the run held out.")
            return _perhaps_held_out(model, index), model.seen.validated
        if name == "train" and data_identity(index) == model.seen.data:
            return training_pool(index), model.seen.trained
    return [sample for sample in index.samples if (sample.split or "train") == name], None


def _perhaps_held_out(model: Predictor, index: Index) -> list[Sample]:
    """A run folder names the files of its own data, which spares decoding the others."""
    if not (model.seen and (model.path / SPLIT).exists()) or data_identity(index) != model.seen.data:
        return training_pool(index)
    names = read_json(model.path / SPLIT)["val"]
    return [sample for sample in training_pool(index) if index.relative(sample) in names]
