"""An exponential moving average of a network's weights and buffers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def ema_decay(update: int, window: float = 0.05) -> float:
    """The decay of update 1, 2, ..., for an average over about the last `window` of the updates so far.

    A fixed decay suits one run length only: 0.9998 leaves 96% of the initial weights after 200 steps.
    """
    return (1 - 1 / update) ** (1 / window)


@torch.no_grad()
def ema_update(averages: Sequence[Tensor], currents: Sequence[Tensor], decay: float) -> None:
    """In place: average = decay * average + (1 - decay) * current."""
    torch._foreach_lerp_(list(averages), list(currents), 1 - decay)


class WeightAverage:
    """Call `update()` after each optimiser step, and `apply()` to put the average into the model."""

    def __init__(self, model: nn.Module, window: float = 0.05) -> None:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.currents = parameters + [buffer for buffer in model.buffers() if buffer.is_floating_point()]
        self.averages = [tensor.detach().clone() for tensor in self.currents]
        self.window = window
        self.updates = 0

    def update(self) -> None:
        self.updates += 1
        ema_update(self.averages, self.currents, ema_decay(self.updates, self.window))

    @torch.no_grad()
    def apply(self) -> None:
        """Swap the model's values with the averages. A second call swaps them back."""
        for current, average in zip(self.currents, self.averages, strict=True):
            trained = current.clone()
            current.copy_(average)
            average.copy_(trained)
