"""What a run needs from its task. Checkpoints, time budgets, ranks and studies are the same for all tasks."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from statistics import median
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from .. import tricks
from ..console import note
from ..data.batches import zoom_for
from ..data.dataset import Split
from ..deadline import Deadline
from ..inference.outputs import outputs_for
from ..inference.predictor import batched
from ..models.spec import ModelSpec, Normalize
from ..planning.network import initial_network
from ..planning.plan import Rules
from ..planning.start import Start
from ..recipe import Recipe
from ..reparam import fuse
from ..report.run import Report

if TYPE_CHECKING:
    from .setup import Setup, Trials

EAGER_STEPS = 10  # Batch norm's momentum changes in the first steps, and each change would compile anew.


@dataclass(frozen=True)
class Score:
    metrics: dict[str, Any]
    results: Any  # What the network made of each image, for the report.
    is_finite: bool
    # For a study's intervals: values whose mean is the headline score, and which vary as it would on other images.
    # One for each image, or jackknife pseudo-values of blocks of them; in the same order in every run.
    pseudo_values: Callable[[], list[float]]
    groups: list[str | None] | None = None  # Values of one group are not independent.


class Task(ABC):
    """The class says how to plan and build a model. An instance makes one run's batches, losses, scores and report.

    `rows` indexes a step's global batch. Draw random numbers for all of it, so that no result depends on world size.
    """

    rules: Rules  # The planner's defaults.
    head_title: ClassVar[str] = ""  # Such as "an FCN", if the task puts a head on a backbone.

    def __init__(self, setup: "Setup") -> None:
        self.setup, self.recipe, self.hardware, self.data = setup, setup.recipe, setup.hardware, setup.data
        self.run, self.model, self.image_count = setup.run, setup.run.model, len(setup.data.train)
        self.outputs: Any = outputs_for(self.run.metadata)
        self.normalize = Normalize(self.run.spec).to(self.hardware.device)
        self.frozen: list[nn.Module] = []
        self.backbone: nn.Module | None = None  # The pretrained part, if the rest trains at --head-lr.
        self.auxiliary = tricks.AuxiliaryHead([])  # Trained beside the model, and not saved with it.

    # The model

    @staticmethod
    def search(trials: "Trials") -> dict[str, Any]:
        """Defaults that are chosen by evidence, before `rules` fills in the others."""
        return {}

    @classmethod
    def build_model(cls, spec: ModelSpec, class_count: int, size: tuple[int, int]) -> nn.Module:
        """To load saved weights into."""
        return spec.build(class_count, size)

    @classmethod
    def initial_model(cls, spec: ModelSpec, recipe: Recipe, start: Start | None, classes: list[str]) -> nn.Module:
        return initial_network(spec, recipe, start, classes).model

    @classmethod
    def fuse(cls, model: Any, example: Tensor) -> nn.Module:
        return fuse(model, example)

    @classmethod
    def for_onnx(cls, model: nn.Module, size: tuple[int, int]) -> nn.Module:
        return model

    # Training

    @classmethod
    def cache_zoom(cls, recipe: Recipe) -> float:
        """How much larger than the input the cache keeps a training image, so that small crops stay sharp."""
        return zoom_for(recipe)

    @classmethod
    def max_epochs(cls, pretrained: bool) -> float:
        """Where a run with --time ends early."""
        return math.inf

    def notes(self) -> list[str]:
        """What to tell the user before the first step."""
        return []

    def prepare(self, deadline: Deadline | None = None, is_resumed: bool = False) -> None:  # noqa: B027
        """Passes over the images before the first step. A resumed run's model has its trained weights already.

        What the clock decides here goes into `self.recipe`.
        """

    def splits_over_threads(self) -> bool:
        """Whether, in training mode, two threads may each call `loss` on a half of a batch at once."""
        return False

    def train_mode(self) -> None:
        self.model.train()
        for module in self.frozen:
            module.eval()

    @abstractmethod
    def batch(self, step: int, progress: float, rows: slice) -> tuple[Tensor, ...]:
        """Tensors with one row for each of these images."""

    @abstractmethod
    def loss(self, batch: tuple[Tensor, ...], step: int, rows: slice) -> Tensor:
        """The mean over these images."""

    def inputs(self, images: Tensor) -> Tensor:
        """From pixels between 0 and 1 to what the network takes."""
        return self.normalize(images).contiguous(memory_format=self.hardware.memory_format)

    # Scores and the report

    def score(self, split: Split) -> Score:
        """Each image is scored once, over all ranks."""
        mine = split.take(self.hardware.world.shard(len(split)))
        found = map(self.outputs.compare, self.run.run_batches(mine.views(), len(mine), "Scoring"), mine.samples)
        results = list(chain(*self.hardware.world.all_gather(list(found))))
        is_finite = all(tensor.isfinite().all() for tensor in self.model.state_dict().values())
        return Score(self.outputs.scores(results), results, is_finite, partial(self.outputs.pseudo_values, results))

    def seconds_to_score_an_image(self) -> float:
        """Measured, on one rank."""
        data, recipe, timings = self.data, self.recipe, []
        views = next(batched(islice(data.val.views(), recipe.batch_size), recipe.size, self.run.pixels_per_batch))
        with self.run.for_many_batches():
            for _ in range(3):
                started = time.monotonic()
                self.score_once(views)
                timings.append((time.monotonic() - started) / len(views))
        return median(timings) + max(split.store.seconds_to_read_an_image() for split in (data.val, data.test))

    def score_once(self, views: np.ndarray) -> None:
        """All the work that the first validation images cause at the end of a run, so that it can be timed."""
        self.outputs.scores(list(map(self.outputs.compare, self.run.forward(views), self.data.val.samples)))

    def calibrate(self, score: Score) -> dict[str, Any]:
        """Make the model ready to be saved. Returns further facts for metrics.json."""
        return {}

    def write_report(self, report: Report, results: Any) -> None:
        """`results` are those of the validation images. Only rank 0 calls this."""
        report.write(
            {"path": self.setup.index.relative(sample), "label": sample.label} for sample in self.data.val.samples
        )


class Compiled:
    """A network that runs compiled, or eagerly where that fails.

    The weights stay the network's own, so nothing that is saved knows of compilation.
    """

    def __init__(self, network: nn.Module, cuda_graphs: bool) -> None:
        self.network = network
        # One graph for each of the few sizes is faster than one for all.
        mode = "reduce-overhead" if cuda_graphs else None
        self.run: Callable[[Tensor], Tensor] = torch.compile(network, mode=mode, dynamic=False)

    def __call__(self, inputs: Tensor) -> Tensor:
        try:
            return self.run(inputs)
        except torch._dynamo.exc.TorchDynamoException as error:
            note(f"Compiling failed, so training goes on without it: {str(error).strip().splitlines()[0]}")
            self.run = self.network
            return self.run(inputs)
