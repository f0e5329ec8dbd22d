"""The interval of a paired difference, over both the seeds and the validation images.

The differences form a table of seeds by images, and both are samples. Two-way analysis of variance splits the
variance of the table's mean into a part for each. Each part takes Student's t for its own degrees of freedom
(Banerjee, 1961): Satterthwaite's pooled ones would be too bold with a handful of seeds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

CONFIDENCE = 0.95
_POWER = 0.8
_MIN_WORTH_SETTLING = 0.5
_MIN_SEEDS_TO_ADVISE, _MAX_SEEDS_TO_ADVISE = 3, 30


@dataclass(frozen=True)
class Difference:
    """In points. `alpha` is this comparison's share of the study's chance of a false call."""

    delta: float
    alpha: float
    seeds: int
    units: int  # Independent images, groups or blocks.
    images: int
    seed_variance: float  # Of one seed's difference.
    image_variance: float  # Of the mean: what no number of seeds removes.
    least_variance: float  # Of the mean, had the seeds no effect of their own. It holds when their scores tie.

    @property
    def interval(self) -> tuple[float, float]:
        half = max(self._half_width(self.seeds, 1), self._t(self.units) * math.sqrt(self.least_variance))
        return max(-100.0, self.delta - half), min(100.0, self.delta + half)

    @property
    def verdict(self) -> str:
        low, high = self.interval
        return "helps" if low > 0 else "hurts" if high < 0 else "inconclusive"

    def to_settle(self) -> str | None:
        """What would find a true change of the size seen, four times in five."""
        if self.verdict != "inconclusive":
            return None
        size = max(abs(self.delta), _MIN_WORTH_SETTLING)
        change = f"a change {'of' if size == abs(self.delta) else 'as small as'} {size:.1f} points"
        most = max(self.seeds, _MAX_SEEDS_TO_ADVISE)
        for factor in (1, 1.5, 2, 3, 5, 10, 20, 50, 100):
            for seeds in range(max(self.seeds + (factor == 1), _MIN_SEEDS_TO_ADVISE), most + 1):
                error = math.sqrt(self.seed_variance / seeds + self.image_variance / factor)
                if self._half_width(seeds, factor) + ndtri(_POWER) * error < size:
                    rounded = float(f"{factor * self.images:.2g}")
                    images = f" and {rounded:,.0f} validation images" if factor > 1 else ""
                    return f"About {seeds} seeds{images} would settle {change}."
        return f"No likely number of seeds or images would settle {change} beside this noise."

    def _half_width(self, seeds: int, more_images: float) -> float:
        from_seeds = self._t(seeds) ** 2 * self.seed_variance / seeds
        return math.sqrt(from_seeds + self._t(self.units * more_images) ** 2 * self.image_variance / more_images)

    def _t(self, count: float) -> float:
        return float(stdtrit(max(1, count - 1), 1 - self.alpha / 2))


def compare(
    table: np.ndarray, comparisons: int = 1, groups: Sequence[str | None] | None = None, images: int | None = None
) -> Difference:
    """`table` is seeds by samples: with minus without. The intervals of all `comparisons` hold together."""
    delta, images = float(table.mean()), images or table.shape[1]
    residuals = _by_unit(table - delta, groups)
    seeds, units = residuals.shape
    by_seed, by_unit = residuals.mean(1), residuals.mean(0)
    if units > 1:
        between = by_unit.var(ddof=1) / units
        interaction = np.square(residuals - by_seed[:, None] - by_unit).sum() / (seeds - 1) / (units - 1)
    else:
        between, interaction = 100.0**2, 0.0
    # As if one more image had gone each way: that a few images agree does not show that all would.
    doubt = 2 * (100 / images) ** 2
    return Difference(
        delta=delta,
        alpha=(1 - CONFIDENCE) / comparisons,
        seeds=seeds,
        units=units,
        images=images,
        seed_variance=float(by_seed.var(ddof=1)),
        image_variance=float(max(0, between - interaction / seeds / units) + doubt),
        least_variance=float(between + doubt),
    )


def _by_unit(residuals: np.ndarray, groups: Sequence[str | None] | None) -> np.ndarray:
    """One column for each group, scaled so that the mean stays; an image without a group is its own."""
    if not groups or not any(groups):
        return residuals
    numbers: dict[str | int, int] = {}
    units = [numbers.setdefault(group or place, len(numbers)) for place, group in enumerate(groups)]
    return np.stack([np.bincount(units, row) for row in residuals]) * len(numbers) / len(units)
