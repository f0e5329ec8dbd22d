"""Axes that place values in percent of a plot's side, so that a plot stretches and its text does not."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[float]
    warp: Callable[[float], float] = float

    def at(self, value: float) -> float:
        start, end = self.warp(self.low), self.warp(self.high)
        return round(100 * min(1, max(0, (self.warp(value) - start) / (end - start))), 2)


def linear_axis(values: Sequence[float], *, margin: float = 0.0, most_steps: int = 5) -> Axis:
    low, high = min(values), max(values)
    if math.isclose(low, high):
        low, high = low - 1 if low else 0, high + 1
    low, high = low - margin * (high - low), high + margin * (high - low)
    unit = 10 ** math.floor(math.log10((high - low) / most_steps))
    step = next(unit * times for times in (1, 2, 5, 10) if (high - low) / (unit * times) <= most_steps * 1.001)
    numbers = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    return Axis(low, high, [float(f"{number * step:.12g}") for number in numbers])


def stretched_axis(values: Sequence[float], detail: float) -> Axis:
    """Linear within about `detail` of zero and logarithmic beyond, so that small values show beside huge ones."""
    low, high = min(*values, -detail) * 1.2, max(*values, detail) * 1.2
    axis = Axis(low, high, [0.0], lambda value: math.asinh(value / detail))
    powers = range(math.floor(math.log10(detail)), 3)
    for tick in (sign * times * 10.0**power for times in (1, 3) for power in powers for sign in (1, -1)):
        if low <= tick <= high and all(abs(axis.at(tick) - axis.at(other)) >= 11 for other in axis.ticks):
            axis.ticks.append(tick)
    return axis
