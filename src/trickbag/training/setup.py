"""All that comes before the first step: plan the run or read its stored recipe, decode the data, build the model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..console import counted, note
from ..data.dataset import Dataset, StoredSplit, prepare
from ..data.index import Index
from ..data.preprocess import Preprocess
from ..deadline import Deadline
from ..hardware import Hardware
from ..inference.evaluation import refuse_nothing_to_score
from ..inference.run import Run
from ..models.spec import ModelSpec
from ..planning.constraints import training_precision
from ..planning.measurements import measure_machine
from ..planning.plan import Plan, adjust_to_data, on_another_machine, plan
from ..planning.start import Start, open_start
from ..planning.survey import Survey, survey
from ..recipe import OPTIONS, PRESETS, Recipe, Request
from ..recipe.options import MACHINE, spell
from ..runs.folder import SPLIT, weights_digest
from ..runs.metadata import Fingerprints, Metadata, SeenImages, data_identity
from ..runs.split_file import read_seen
from ..tasks import outputs_class, task_class
from .checkpoint import Checkpoint
from .inventory import Entries, checksum
from .pace import step_count
from .task import Task

_ALWAYS_ANNOUNCED = {"size", "resize", "epochs", "batch_size", "optimizer", "lr", "schedule"}


class FeatureCache:
    """The frozen stages' output, which no seed changes. Only the last run's or trial's is kept, to bound the memory."""

    def __init__(self) -> None:
        self._kept: tuple[object, list[Tensor], float] | None = None
        self.seconds_saved = 0.0

    def put(self, key: object, features: list[Tensor], seconds: float) -> None:
        self._kept = key, features, seconds

    def get(self, key: object, first_rows: list[Tensor]) -> list[Tensor] | None:
        """`key` stands for the preprocessing. Equal features for the first batch imply the same frozen weights."""
        kept, self._kept = self._kept, None
        if not kept or (kept[0], len(kept[1])) != (key, len(first_rows)):
            return None
        if not all(torch.equal(whole[: len(rows)], rows) for whole, rows in zip(kept[1], first_rows, strict=True)):
            return None
        self.seconds_saved += kept[2]
        return kept[1]


class DatasetCache:
    """The runs of a study share one, which spares each a look at every file. It keeps only the last data set."""

    def __init__(self, index: Index) -> None:
        self.index, self.near_copies, self.features = index, True, FeatureCache()
        self._settings: object = None
        self._data: Dataset | None = None
        self._checksum: int | None = None

    def load(
        self,
        recipe: Recipe,
        start: Start | None,
        known: Fingerprints,
        deadline: Deadline | None,
        split: StoredSplit | None = None,
    ) -> Dataset:
        levels = start.metadata.preprocess.levels if start and start.metadata else None
        preprocess = Preprocess(recipe.size, recipe.resize, recipe.crop_fraction or 1.0, levels)
        settings = preprocess, task_class(recipe.task).cache_zoom(recipe), recipe.val_fraction
        if self._data is None or (settings, known.pack()) != self._settings:
            self._settings, self._data, self._checksum = (settings, known.pack()), None, None
            self._data = prepare(self.index, *settings, deadline, known.__contains__, split, self.near_copies)
            refuse_nothing_to_score(self._data.val.samples, self.index, "val")
        return self._data

    def checksum(self, setup: "Setup") -> int:
        """Of the images, the labels and the split of the last data set."""
        if self._checksum is None:
            self._checksum = checksum(setup.data_entries())
        return self._checksum


@dataclass(frozen=True)
class Trials:
    """What a task needs to try networks on the training images."""

    request: Request
    survey: Survey
    hardware: Hardware
    deadline: Deadline | None
    datasets: DatasetCache
    plan_and_load: Callable[[dict[str, Any]], tuple[Plan, Dataset, Fingerprints]]  # With these further defaults.


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    run: Run  # The model, with its spec and metadata.
    index: Index
    data: Dataset
    hardware: Hardware
    start: Start | None
    known: Fingerprints  # The pictures that the starting weights or the teacher were trained on.
    features: FeatureCache
    plan: Plan | None  # A resumed run has none.

    @cached_property
    def seen(self) -> SeenImages:
        return SeenImages(data_identity(self.index), chain(self.known, self.data.train.digests), self.data.val.digests)

    @property
    def epochs_to_recover(self) -> float:
        """Fine-tuning for fewer epochs than this may make the initial model worse."""
        return self.start.epochs_to_recover(self.recipe, self.data.classes) if self.start else 0

    def inventory(self) -> Entries:
        if self.recipe.teacher:
            yield "the teacher", weights_digest(Path(self.recipe.teacher))
        yield from self.data_entries()

    def data_entries(self) -> Entries:
        if not outputs_class(self.recipe.task).labels_fit_split_file:
            yield "the classes", ascii((self.data.classes, self.index.legend)).encode()
        for name, split in (("train", self.data.train), ("val", self.data.val), ("test", self.data.test)):
            for sample, digest in zip(split.samples, split.digests, strict=True):
                yield self.index.relative(sample), digest + sample.checksum_input(name)

    def warnings(self) -> list[str]:
        """What makes the score misleading."""
        overlap = self.seen.trained.count(self.data.val.digests + self.data.test.digests) if self.known else 0
        text = f"The start or the teacher has learnt {overlap:,} of the scored images: the score will be too high."
        return [text] if overlap else []


def set_up(
    request: Request, datasets: DatasetCache, hardware: Hardware, deadline: Deadline | None = None, tries: bool = False
) -> Task:
    """A new run. If it `tries`, the task may choose its network by trials on the training images."""
    facts = survey(datasets.index, request)
    task, measured = task_class(facts.task), None

    def plan_and_load(defaults: dict[str, Any]) -> tuple[Plan, Dataset, Fingerprints]:
        planned = plan(replace(request, defaults=request.defaults | defaults), task.rules, facts, hardware, measured)
        known = _already_trained_on(planned.recipe, planned.start)
        return planned, datasets.load(planned.recipe, planned.start, known, deadline), known

    found = task.search(Trials(request, facts, hardware, deadline, datasets, plan_and_load)) if tries else {}
    if deadline and not found:
        precision = training_precision(request.given, PRESETS[request.preset], hardware)
        measured = measure_machine(facts, hardware, precision, deadline)
    planned, data, known = plan_and_load(found)
    new_share = 1 - known.count(data.train.digests) / len(data.train) if known else 1
    planned = adjust_to_data(planned, request, data, new_share, hardware)
    return _with_model(planned.recipe, planned.spec, planned.start, known, datasets, data, hardware, planned)


def restore(
    saved: Checkpoint, request: Request, datasets: DatasetCache, hardware: Hardware, split: StoredSplit | None = None
) -> Task:
    """A run from its checkpoint. Nothing is planned or measured again."""
    recipe = on_another_machine(Recipe.restore(saved.facts["recipe"]), request, hardware)
    start = open_start(recipe.backbone or recipe.model, recipe.weights)
    known = _already_trained_on(recipe, start)
    data = datasets.load(recipe, start, known, None, split)
    if "spec" in saved.facts:
        spec = ModelSpec(**saved.facts["spec"])
    else:  # Release 0.1.0 stored none. With every option given, the planner has nothing else to choose.
        held = Request(from_file=recipe.settings())
        spec = plan(held, task_class(recipe.task).rules, survey(datasets.index, held), hardware).spec
    return _with_model(recipe, spec, start, known, datasets, data, hardware, None)


def announce(task: Task, request: Request) -> None:
    """Say what a new run is about to do."""
    setup, recipe, data = task.setup, task.recipe, task.data
    counts = f"{len(data.train):,} training, {len(data.val):,} validation" + " (held out)" * bool(recipe.val_fraction)
    counts += f", {len(data.test):,} test" if len(data.test) else ""
    classes = counted(len(data.classes), "class", "classes")
    note(f"Data: {classes}; {counts} images, read as {setup.index.layout}.")
    for text in (*task.notes(), *(setup.plan.notes if setup.plan else ()), *setup.warnings()):
        note(text)
    parameters = sum(parameter.numel() for parameter in task.model.parameters())
    guess = f"about {recipe.epochs:.1f} epochs" if recipe.epochs >= 1 else "under one epoch"
    network = " on ".join(filter(None, (task.head_title, task.run.spec.name)))
    origin = "pretrained" if recipe.pretrained else "from scratch"
    length = guess if recipe.time else f"{step_count(recipe, task.image_count):,} steps"
    note(
        f"Plan: {network} ({parameters / 1e6:.1f} M parameters, {origin}), "
        f"{length} on {recipe.device} in {recipe.precision}."
    )
    hidden = {*request.given, "task", "model", "backbone", "pretrained", *(["epochs"] if recipe.time else [])}
    chosen = [
        spell(name, value)
        for name, value in vars(recipe).items()
        if name not in hidden and OPTIONS[name].group != MACHINE
        if value is not None and (name in _ALWAYS_ANNOUNCED or value != getattr(Recipe, name))
    ]
    if chosen:
        note(f"Chose: {' '.join(chosen)}")


def _with_model(
    recipe: Recipe,
    spec: ModelSpec,
    start: Start | None,
    known: Fingerprints,
    datasets: DatasetCache,
    data: Dataset,
    hardware: Hardware,
    planned: Plan | None,
) -> Task:
    task, index = task_class(recipe.task), datasets.index
    model = hardware.place(task.initial_model(spec, recipe, start, data.classes))
    metadata = Metadata(
        data.classes, data.preprocess, 1.0, recipe.task, index.legend, recipe.masks, recipe.ignore or ()
    )
    run = Run(Path(), model, spec, metadata)
    return task(Setup(recipe, run, index, data, hardware, start, known, datasets.features, planned))


def _already_trained_on(recipe: Recipe, start: Start | None) -> Fingerprints:
    """What a starting run or a teacher was trained on shapes this model too."""
    runs = [*([Path(recipe.teacher)] if recipe.teacher else []), *([start.folder] if start and start.metadata else [])]
    return Fingerprints(chain(*(read_seen(run).trained for run in runs if (run / SPLIT).exists())))
