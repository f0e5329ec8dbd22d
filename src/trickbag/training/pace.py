"""How steps map to progress through the schedule. A step is a (start, end) between 0 and 1."""

import time
from bisect import bisect
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, repeat
from statistics import median_low

from ..deadline import Deadline
from ..distributed import SINGLE_PROCESS, World
from ..recipe import Recipe
from ..recipe.kinds import PHASES
from ..tricks.schedules import progressive_costs

Span = tuple[float, float]


def step_count(recipe: Recipe, image_count: int) -> int:
    return sum(recipe.pace) if recipe.pace else round(recipe.epochs * image_count / recipe.batch_size)


def warmup_length(recipe: Recipe, image_count: int) -> float:
    divisions = PHASES if recipe.pace or recipe.time else step_count(recipe, image_count)
    return round(divisions * recipe.warmup_epochs / recipe.epochs) / divisions


def fixed_pace(recipe: Recipe, image_count: int) -> Iterator[Span]:
    """Equal steps, or those that a run with a time budget recorded."""
    counts: Sequence[int] = recipe.pace or [1] * step_count(recipe, image_count)
    for phase, count in enumerate(counts):
        yield from [(phase / len(counts), (phase + 1) / len(counts))] * count


class TimedPace:
    """Reads progress off the clock, so the schedule ends at the deadline however the machine's speed varies.

    Progress moves in hundredths, so the number of steps in each is all that it takes to replay the run.
    """

    def __init__(
        self,
        recipe: Recipe,
        deadline: Deadline,
        max_steps: int,
        taken: list[int] | None = None,
        world: World = SINGLE_PROCESS,
    ) -> None:
        self.recipe, self.deadline, self.max_steps, self.world = recipe, deadline, max_steps, world
        self.counts = taken or [0] * PHASES

    @property
    def ended_early(self) -> bool:
        return sum(self.counts) == self.max_steps

    @property
    def was_cut_short(self) -> bool:
        """A step took so much longer than those before it that the deadline passed with the rate still high."""
        return not self.ended_early and not any(self.counts[PHASES * 3 // 4 :])

    def __iter__(self) -> Iterator[Span]:
        # Only rank 0 reads its clock, so all ranks take the same steps.
        phases = self._phases() if self.world.is_main else iter(())
        while (phase := self.world.all_reduce_max(next(phases, -1))) >= 0:
            self.counts[phase] += 1
            yield phase / PHASES, (phase + 1) / PHASES

    def _phases(self) -> Iterator[int]:
        # Each phase gets time in proportion to its steps' cost, and so about the same number of steps.
        phase_ends = list(accumulate(progressive_costs(self.recipe.size, self.recipe.start_size, PHASES)))
        first_step = sum(self.counts)
        phase = max((number for number, count in enumerate(self.counts) if count), default=0)
        behind = phase_ends[phase - 1] if phase else 0  # A resumed run spreads the rest over the time that is left.
        begun = last = time.monotonic()
        recent: deque[float] = deque(maxlen=5)
        ticks = self.deadline.slowdown.watch() if self.recipe.start_size == 1 else repeat(None)
        for step, _ in zip(range(first_step, self.max_steps), ticks, strict=False):
            now, end = time.monotonic(), self.deadline.end
            if step == first_step + 1:  # The first step also pays for setting up, and says nothing about the others.
                begun = now
            elif step > first_step:
                recent.append(now - last)
            last, step_seconds = now, median_low(recent or [0])
            if step and now + step_seconds > end:
                return
            is_last = now + 2 * step_seconds > end
            share = (now + step_seconds * (1 if is_last else 0.5) - begun) / max(end - begun, 1e-9)
            by_clock = bisect(phase_ends, behind + share * (phase_ends[-1] - behind))
            phase = min(PHASES - 1, max(phase, by_clock, step * PHASES // self.max_steps))
            yield phase

    def counts_up_to(self, steps: int) -> list[int]:
        """Without a step that was begun and failed."""
        ends = [min(end, steps) for end in accumulate(self.counts, initial=0)]
        return [end - start for start, end in pairwise(ends)]

    def as_run(self, image_count: int) -> Recipe:
        """The recipe that repeats these steps."""
        epochs = sum(self.counts) * self.recipe.batch_size / image_count
        warmup_epochs = warmup_length(self.recipe, image_count) * epochs
        return replace(self.recipe, time=None, pace=tuple(self.counts), epochs=epochs, warmup_epochs=warmup_epochs)
