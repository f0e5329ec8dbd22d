"""The command line: parses, calls the Python API, prints."""

import atexit
import gc
import io
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import trickbag

from ..allocator import keeping_freed_memory
from ..errors import InputError, TrainingDiverged, explaining_lack_of_memory
from ..interrupts import Terminated, handling, interrupt
from .arguments import parse


def main(words: Sequence[str] | None = None) -> int:
    if words is None:  # The process is ours, and a last search for garbage would delay its end by a second.
        atexit.register(gc.freeze)
        atexit.register(_drop_unwritten_notes)
        _open_closed_streams()
        with keeping_freed_memory():
            return main(sys.argv[1:])
    try:
        command, arguments = parse(words)
        as_json = arguments.pop("json")
        if command == "predict":
            arguments["probabilities"] = as_json
        with (
            _stdout_to_stderr(),
            handling(interrupt, signal.SIGTERM),
            explaining_lack_of_memory("Close other programs, or use a part of the data."),
        ):
            result = _execute(command, arguments)
        from ..distributed import launched_world
        from .summaries import summarize

        if launched_world().is_main:
            _print(json.dumps(result) if as_json else summarize(command, result, arguments.get("data")))
    except (InputError, OSError, TrainingDiverged) as error:
        _note(f"Error: {_message(error)}")
        return 1 if isinstance(error, TrainingDiverged) else 2
    except KeyboardInterrupt as stop:
        _note("Interrupted.")
        return 128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
    return 0


def _execute(command: str, arguments: dict[str, Any]) -> Any:
    if command == "cache":
        from ..data.cache.status import cache_status

        return cache_status(**arguments)
    result = getattr(trickbag, "evaluate" if command == "eval" else command)(**arguments)
    return result if isinstance(result, dict | list) else result.metrics | {"run": str(result.path)}


def _note(text: str) -> None:
    from ..console import note

    note(text)


def _open_closed_streams() -> None:
    """After `2>&-`, the next file to be opened would get stderr's number, and with it every library's warnings."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        if descriptor:
            setattr(sys, ("stdout", "stderr")[descriptor - 1], os.fdopen(descriptor, "w"))
    os.close(descriptor)


def _drop_unwritten_notes() -> None:
    """Python exits with status 120 if it cannot flush stderr."""
    try:
        sys.stderr.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename} ({error.strerror}). Put that right, or choose another path."
    return str(error)


def _print(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A class name may be outside the terminal's encoding.
    try:
        print(text, flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Whatever a library prints must not land in the result. Gloo and NCCL print from C++, past sys.stdout."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
