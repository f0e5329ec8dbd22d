"""The errors that reach users as one plain message."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path


class InputError(ValueError):
    """Bad data, options or paths. The message names the cause and the fix."""


class TrainingDiverged(RuntimeError):
    """The loss stopped being a usable number."""


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception type for it. PyTorch's other allocators and ONNX Runtime's say so in words."""
    words = "out of memory|can't allocate memory|not enough memory|bad.alloc|failed to allocate|could not allocate"
    return isinstance(error, MemoryError) or (
        not isinstance(error, InputError)
        and (type(error).__name__ == "OutOfMemoryError" or bool(re.search(words, str(error), re.IGNORECASE)))
    )


@contextmanager
def explaining_lack_of_memory(
    advice: str = "Raise --accumulate, which `resume` takes too, or lower --size.",
) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"The device ran out of memory. {advice}") from error


def user_path(given: object, wanted: str) -> Path:
    """With `~` expanded. It need not exist."""
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"Give the path of {wanted}, not a {type(given).__name__}.")
    if not os.fspath(given):
        raise InputError(f"The path is empty. Give {wanted}.")
    try:
        return Path(given).expanduser()
    except RuntimeError:
        raise InputError(f"{os.fspath(given)} starts with an unknown user. Your own home is ~/.") from None


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the closest known words, with a leading space; empty if none is close."""
    spellings = {_plainly(name): name for name in known}
    word = _plainly(word)
    matches = [word] if word in spellings else get_close_matches(word, spellings, n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(prefix + spellings[match] for match in matches)}?" if matches else ""


def some_of(items: Sequence[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def _plainly(word: str) -> str:
    return word.lower().replace("-", "_")
