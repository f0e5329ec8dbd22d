"""A time budget for a whole command."""

import time
from dataclasses import dataclass

from .errors import InputError

_START_AND_EXIT_SECONDS = 1.8  # The interpreter's, and saving the run with its report.
_SHARE_BEFORE_PROJECTING = 0.05  # The first moments of any work are slow, and would mislead.


@dataclass(frozen=True)
class Deadline:
    started: float  # On the clock of time.monotonic().
    budget: float
    reserved: float = 0.0  # For what must come last.

    @property
    def end(self) -> float:
        return self.started + self.budget - self.reserved - _START_AND_EXIT_SECONDS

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
