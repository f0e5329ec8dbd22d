"""The errors that reach users as one plain message."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class InputError(ValueError):
    """Bad data, options or paths. The message names the cause and the fix."""


class TrainingDiverged(RuntimeError):
    """The loss stopped being a usable number."""


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the closest known words, with a leading space; empty if none is close."""
    matches = get_close_matches(word.lower(), list(known), n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(prefix + match for match in matches)}?" if matches else ""


def some_of(items: Sequence[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"
