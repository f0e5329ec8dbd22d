"""What the planner knows about the machine. Only a run with --time measures it."""

import time
from typing import NamedTuple

import torch
from torch.nn import functional as F

from ..data.index import evenly_spaced
from ..data.preprocess import Preprocess
from ..deadline import Deadline
from ..hardware import Hardware
from .survey import Survey

_EFFICIENCY = 0.9  # Of a whole network, against one convolution.
_SET_UP_SECONDS = 2.0  # To build the network, load its weights and time its scoring.
_CONVOLUTIONS_TIMED, _FILES_TIMED = 24, 8


class Measurements(NamedTuple):
    work: float  # The multiply-adds that all ranks can do in the time that decoding leaves.
    scoring_slowdown: float  # Scoring is in float32, whatever training is in.


def measure_machine(data: Survey, hardware: Hardware, precision: str, deadline: Deadline) -> Measurements:
    """All ranks measure, so that they load the machine as in training, and all take rank 0's result."""
    speeds = {name: _speed(hardware, name) for name in {precision, "float32"}}
    seconds = max(
        deadline.left() - seconds_to_decode(data) - _SET_UP_SECONDS, deadline.left() / 2
    )  # The cache may be warm.
    work, slowdown = seconds * speeds[precision] * hardware.world.size, speeds[precision] / speeds["float32"]
    return hardware.world.all_gather(Measurements(work, slowdown))[0]


def seconds_to_decode(data: Survey) -> float:
    """All the images, with a cold cache."""
    some, timings = [sample.image for sample in evenly_spaced(data.samples, _FILES_TIMED)], list[float]()
    while len(timings) < 2 and sum(timings) < 0.2:  # The first also loads the decoders.
        started = time.monotonic()
        list(Preprocess((128, 128)).read(some))
        timings.append(time.monotonic() - started)
    return min(timings) / len(some) * (data.images + data.scored_images)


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
