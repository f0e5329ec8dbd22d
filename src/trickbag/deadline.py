"""A time budget for a whole command."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from .errors import InputError

_START_AND_EXIT_SECONDS = 1.8  # The interpreter's, and saving the run with its report.
_SHARE_BEFORE_PROJECTING = 0.05  # The first moments of any work are slow, and would mislead.
_PIECES_COMPARED, _MAX_SLOWDOWN = 16, 2.0


class Slowdown:
    """How much slower the machine has become since the time for a run's last work was set aside."""

    def __init__(self) -> None:
        self.factor = 1.0

    def watch(self) -> Iterator[None]:
        """Advance it after each of many equal pieces of work."""
        recent: deque[float] = deque(maxlen=_PIECES_COMPARED)
        before, usual, last = self.factor, 0.0, time.monotonic()
        while True:
            yield
            now = time.monotonic()
            recent.append(now - last)
            last = now
            if len(recent) == _PIECES_COMPARED:
                usual = usual or sum(recent)
                self.factor = min(_MAX_SLOWDOWN, max(1, before * sum(recent) / max(usual, 1e-9)))


@dataclass(frozen=True)
class Deadline:
    started: float  # On the clock of time.monotonic().
    budget: float
    reserved: float = 0.0  # For what must come last.
    slowdown: Slowdown = field(default_factory=Slowdown, compare=False)

    @property
    def end(self) -> float:
        return self.started + self.budget - self.reserved * self.slowdown.factor - _START_AND_EXIT_SECONDS

    def left(self) -> float:
        return self.end - time.monotonic()

    def require(self, seconds: float, work: str) -> None:
        """Refuse to go on unless `seconds` are left for `work`."""
        if seconds > self.left():
            needed = self.budget - self.left() + seconds
            raise InputError(
                f"--time {self.budget:g}s is too short for this data: {work} would end after about "
                f"{needed:,.0f} s. Allow more time, or choose a smaller --size or --model."
            )

    def project(self, since: float, done: float, work: str) -> None:
        """Refuse early if `work`, begun at `since` and `done` from 0 to 1, is heading past the end."""
        spent = time.monotonic() - since
        if done and spent > self.budget * _SHARE_BEFORE_PROJECTING:
            self.require(spent * (1 - done) / done, work)
