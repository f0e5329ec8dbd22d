"""What a run needs from its kind of task. Checkpoints, time budgets, ranks and studies are the same for all."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from ..deadline import Deadline
from ..recipe import Recipe
from ..tasks.memo import FeatureMemo
from .loop import Task

TEACHER = "the teacher"  # Its name in an inventory.


@dataclass(frozen=True)
class Score:
    metrics: dict[str, Any]
    # For a study's intervals: values whose mean is the headline score, and which vary as it would on other images.
    # One for each validation image, or jackknife pseudo-values of blocks of them; in the same order in every run.
    samples: Callable[[], list[float]]
    groups: list[str | None] | None = None  # Samples of one group are not independent.


class Work(Protocol):
    """Made from (choices, index, hardware, deadline): it builds the network and settles every choice.

    It needs the training images' number for that, so it decodes the data too. All ranks call all but the last two.
    """

    model: nn.Module
    metric: str  # The headline score's name among the metrics.
    image_count: int
    validation_count: int
    test_count: int
    memo: FeatureMemo  # A study gives all its runs the same one.

    def announce(self) -> None:
        """Say what the run is about to do."""

    def warnings(self) -> list[str]:
        """What makes the score misleading. `announce` says it too."""

    def inventory(self) -> Iterable[tuple[str, bytes]]:
        """Each input's name, and bytes that change when its content, its label or its split does."""

    def task(self, recipe: Recipe, deadline: Deadline | None, at_most: int | None = None) -> Task:
        """With `at_most`, on only so many of the training images, to time a few steps."""

    def seconds_to_score_an_image(self) -> float:
        """Measured, on one rank."""

    def score(self, final: bool) -> Score:
        """On the validation images, each once over all ranks. A final score adds the test split and other facts."""

    def opened(self, folder: Path) -> Any:
        """The trained model, as `load(folder)` would give it."""

    def write_report(
        self, folder: Path, recipe: Recipe, metrics: dict[str, Any], history: list[dict[str, Any]]
    ) -> None:
        """After the final score."""

    def save(self, folder: Path) -> None:
        """Write the split, the weights and their config."""
