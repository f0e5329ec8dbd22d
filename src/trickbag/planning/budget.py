"""How much work a run may do, in multiply-adds. A backward pass counts as two forward ones."""

from dataclasses import dataclass

from torch import nn

from ..models.structure import Cost, measure, multiply_adds_a_value
from ..tricks import winograd_share
from .survey import Survey

GPU_SPEED = 50  # The work that a GPU is given, in CPUs.
_MOVING_PER_VALUE = 100  # In multiply-adds: its norm, its activation and its trips to memory.
_SAFETY = 1.5


@dataclass(frozen=True)
class Budget:
    data: Survey
    gpu: bool
    work: float | None = None  # What fits into --time. Without it the data's size decides.
    scoring_slowdown: float = 1.0
    winograd: bool = False

    def cost(self, model: nn.Module, size: tuple[int, int]) -> Cost:
        """Under --time it is corrected for what else takes time, or saves it."""
        return measure(model, size) if self.work is None else measure(model, size, self._price)

    def _price(self, layer: nn.Module) -> float:
        return multiply_adds_a_value(layer) * (winograd_share(layer) if self.winograd else 1) + _MOVING_PER_VALUE

    def for_fine_tuning(self, image_work: float) -> float:
        return self._left(12e12 * max(1, self.data.images / 3000) ** 0.5, image_work)

    def for_scratch(self, size: tuple[int, int], image_work: float) -> float:
        return self._left(1.6e6 * (self.data.images * size[0] * size[1]) ** 0.9, image_work)

    def surely_covers(self, images: float, image_work: float) -> bool:
        """So many forward passes and the scoring, even if the machine is slower than its brief measurement says."""
        passes = images + self.data.scored_images * self.scoring_slowdown
        return self.work is None or passes * image_work * _SAFETY <= self.work

    def _left(self, usual: float, image_work: float) -> float:
        if self.work is None:
            return usual * (GPU_SPEED if self.gpu else 1)
        return max(0.0, self.work - self.data.scored_images * image_work * self.scoring_slowdown)
