"""Learning rates. `progress` runs from 0 to 1."""

import math
from collections.abc import Sequence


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
