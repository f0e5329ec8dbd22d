"""How much work a run may do, in multiply-adds. A backward pass counts as two forward ones."""

import time
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from ..data.preprocess import Preprocess
from ..deadline import Deadline
from ..hardware import Hardware
from ..models.structure import Cost, measure, multiply_adds_a_value
from ..recipe import Choices
from ..tricks import winograd_share
from .survey import Survey

_GPU_SPEED = 50  # The work that a GPU is given, in CPUs.
_MOVING_PER_VALUE = 100  # In multiply-adds: its norm, its activation and its trips to memory.
_EFFICIENCY = 0.9  # Of a whole network, against one convolution.
_SAFETY = 1.5
_SET_UP_SECONDS = 2.0  # To build the network, load its weights and time its scoring.
_CONVOLUTIONS_TIMED, _FILES_TIMED = 24, 8


@dataclass(frozen=True)
class Budget:
    data: Survey
    gpu: bool
    work: float | None = None  # What fits into --time. Without it the data's size decides.
    scoring_slowdown: float = 1.0  # Scoring is in float32, whatever training is in.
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
            return usual * (_GPU_SPEED if self.gpu else 1)
        return max(0.0, self.work - self.data.scored_images * image_work * self.scoring_slowdown)


def make_budget(data: Survey, hardware: Hardware, choices: Choices, deadline: Deadline | None) -> Budget:
    if deadline is None:
        return Budget(data, hardware.is_gpu)
    # All ranks measure, so that they load the machine as in training, and all follow the leader's result.
    return hardware.world.all_gather(_measured_budget(data, hardware, choices, deadline))[0]


def _measured_budget(data: Survey, hardware: Hardware, choices: Choices, deadline: Deadline) -> Budget:
    precision = choices["precision"]
    speeds = {name: _speed(hardware, name) for name in {precision, "float32"}}
    decoding = _seconds_a_file(data) * (data.images + data.scored_images)
    seconds = max(deadline.left() - decoding - _SET_UP_SECONDS, deadline.left() / 2)  # The cache may be warm.
    slowdown = speeds[precision] / speeds["float32"]
    work = seconds * speeds[precision] * hardware.world.size
    return Budget(data, hardware.is_gpu, work, slowdown, choices["winograd"])


def _speed(hardware: Hardware, precision: str) -> float:
    """Multiply-adds a second, from a convolution's forward and backward pass."""
    count, channels, side = (256, 128, 28) if hardware.is_gpu else (16, 96, 14)
    shapes = (count, channels, side, side), (channels, channels, 3, 3)
    images, kernel = (
        torch.ones(shape, device=hardware.device).contiguous(memory_format=hardware.memory_format).requires_grad_()
        for shape in shapes
    )
    seconds = []
    for _ in range(_CONVOLUTIONS_TIMED):
        started = time.monotonic()
        with hardware.autocast(precision):
            output = F.conv2d(images, kernel, padding=1)
        torch.autograd.grad(output, (images, kernel), output)[1].sum().item()
        seconds.append(time.monotonic() - started)
    return _EFFICIENCY * 3 * output.numel() * channels * 9 / sorted(seconds)[len(seconds) // 4]


def _seconds_a_file(data: Survey) -> float:
    paths = data.examples[:: max(1, len(data.examples) // _FILES_TIMED)]
    started = time.monotonic()
    list(Preprocess((128, 128)).read(paths))
    return (time.monotonic() - started) / len(paths)
