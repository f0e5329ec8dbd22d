"""The learning rate and the image size, as functions of progress from 0 to 1."""

import math
from collections.abc import Sequence

_STAGES = 4
_FULL_SIZE_FROM = 0.8


def linear_scaling(base_lr: float, batch_size: int, base_batch_size: int = 256) -> float:
    return base_lr * batch_size / base_batch_size


def warmup(progress: float, length: float) -> float:
    """The factor that rises linearly to 1 over the first `length` of the run."""
    return min(1.0, progress / length) if length > 0 else 1.0


def cosine_decay(progress: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * progress))


def step_decay(progress: float, milestones: Sequence[float] = (0.25, 0.5, 0.75), factor: float = 0.1) -> float:
    return factor ** sum(progress >= milestone for milestone in milestones)


def learning_rate(
    start: float, end: float, *, peak: float, warmup_length: float = 0.0, schedule: str = "cosine"
) -> float:
    """The rate of the step that takes progress from `start` to `end`: step i of n is (i / n, (i + 1) / n).

    Warm-up reads the step's end and decay its start, so that no step is wasted on a rate of zero.
    """
    if start < warmup_length:
        return peak * warmup(end, warmup_length)
    since_warmup = (start - warmup_length) / (1 - warmup_length)
    factors = {
        "cosine": cosine_decay(since_warmup),
        "linear": 1 - since_warmup,
        "step": step_decay(start),
        "constant": 1.0,
    }
    if schedule not in factors:
        raise ValueError(f"Unknown schedule {schedule!r}; choose one of {', '.join(factors)}.")
    return peak * factors[schedule]


def progressive_size(progress: float, size: tuple[int, int], start: float = 0.5, multiple: int = 8) -> tuple[int, int]:
    """The size to train at: from `start` of `size`, in four equal rises, to all of it for the last fifth."""
    stage = int(progress / _FULL_SIZE_FROM * _STAGES + 1e-9)
    if stage >= _STAGES or start >= 1:
        return size
    scale = start + (1 - start) * stage / _STAGES
    height, width = (min(side, max(1, round(side * scale / multiple)) * multiple) for side in size)
    return height, width


def progressive_costs(size: tuple[int, int], start: float, points: int = _STAGES + 1) -> list[float]:
    """The work of a step, as a share of a full-size step's, at evenly spaced points of the run."""
    sizes = (progressive_size(point / points, size, start) for point in range(points))
    return [height * width / (size[0] * size[1]) for height, width in sizes]
