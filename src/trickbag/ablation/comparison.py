"""One question of a study."""

from dataclasses import dataclass, field
from typing import Any

Values = dict[str, Any]  # Options by name; in a change, None takes one away.


@dataclass(frozen=True)
class Comparison:
    """The base with the changes `on`, against the base with the changes `off`."""

    name: str
    factor: str  # Comparisons of one factor exclude each other in the best recipe.
    on: Values = field(default_factory=dict)
    off: Values = field(default_factory=dict)
    is_of_values: bool = False  # From --vary.
    after: str | None = None  # In a ladder, the step whose changes both sides have.
    teacher: Values | None = None  # The changes, on top of those, that train a teacher for the side `on`.
    paper: float | None = None  # The change in top-1 that the paper reports.
    impossible: str | None = None  # Why it cannot be made here.
