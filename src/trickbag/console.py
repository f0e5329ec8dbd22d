"""Notes and progress bars, all on stderr."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from .deadline import Deadline

# Besides the usual ones: line separators, and the marks that reverse the direction of the text after them.
_CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_SECONDS_BETWEEN_LOG_LINES = 15


class _Stderr:
    """sys.stderr, less its failures: a closed terminal, a reader that has left or a full disk must not end a run."""

    def write(self, text: str) -> None:
        with suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(text)
            sys.stderr.flush()

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        return sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


_console = Console(file=cast(Any, _Stderr()), markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Spell out control characters, so that a file or class name cannot steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def note(text: str) -> None:
    _console.print(printable(text))


@contextmanager
def quiet(is_on: bool = True) -> Iterator[None]:
    """No notes and no progress."""
    before, _console.quiet = _console.quiet, _console.quiet or is_on
    try:
        yield
    finally:
        _console.quiet = before


def counted(number: float, noun: str, plural: str = "") -> str:
    return f"{round(number, 2):,.10g} {noun if number == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 120:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes > 1 else f"{seconds:.0f} s"


@contextmanager
def progress(title: str, deadline: Deadline | None = None) -> Iterator[Callable[..., None]]:
    """Yield `update(fraction_done, detail="")`. A terminal gets a bar, a log file an occasional line.

    With a deadline, work that is heading past it is refused.
    """
    started = time.monotonic()
    shows_bar = _console.is_interactive and not _console.quiet
    with _bar(title) if shows_bar else nullcontext(_log_lines(title, started)) as show:

        def update(done: float, detail: str = "") -> None:
            if deadline:
                deadline.project(started, done, title.lower())
            show(done, detail)

        yield update


@contextmanager
def _bar(title: str) -> Iterator[Callable[[float, str], None]]:
    detail = TextColumn("left  {task.description}", markup=False)
    columns = TextColumn(title), BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), detail
    with Progress(
        *columns, console=_console, transient=True, refresh_per_second=2, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda done, detail: bar.update(task, completed=done, description=detail)


def _log_lines(title: str, started: float) -> Callable[[float, str], None]:
    last_line = started

    def show(done: float, detail: str) -> None:
        nonlocal last_line
        now = time.monotonic()
        if done > 0 and now - last_line > _SECONDS_BETWEEN_LOG_LINES:
            last_line = now
            left = duration((now - started) * (1 - done) / done)
            note(f"{title}: {done:.0%}, {left} left  {detail}".rstrip())

    return show
