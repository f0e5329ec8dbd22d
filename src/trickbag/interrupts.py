"""Ctrl-C and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds and cleans up as Ctrl-C does."""


def interrupt(number: int, _frame: Any = None) -> NoReturn:
    raise Terminated if number == signal.SIGTERM else KeyboardInterrupt


@contextmanager
def handling(handler: Callable[[int, Any], None], *numbers: int) -> Iterator[None]:
    """A signal that the process was told to ignore stays ignored, and only the main thread can have handlers."""
    with ExitStack() as undo:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def postponing_interrupts() -> Iterator[Callable[[], int]]:
    """Yield a function that gives the number of the signal that has come, or 0. A second Ctrl-C acts at once."""
    received = [0]

    def remember(number: int, _frame: Any) -> None:
        if number == received[0] == signal.SIGINT:
            interrupt(number)
        received[0] = number

    with handling(remember, signal.SIGINT, signal.SIGTERM):
        yield lambda: received[0]
    if received[0]:
        interrupt(received[0])
