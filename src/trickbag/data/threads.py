"""Work on many files at once. Pillow releases the interpreter lock; threads need no shared memory or start method."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from os import cpu_count
from typing import Any

_THREADS = min(16, cpu_count() or 1)
_QUICK_SECONDS = 3e-4  # On quicker items, threads lose more in passing the interpreter lock than they gain.
_WARM_UP_SECONDS = 0.05
_MANY_ITEMS = 5000  # Fewer, such as a batch, would not repay finding out.


def map_in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    """In order. Of many items, the caller's thread does as many as are quick."""
    return (_alone_at_first if len(items) >= _MANY_ITEMS else _pooled)(function, items)


def _alone_at_first(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    credit = _WARM_UP_SECONDS
    for done, item in enumerate(items, 1):
        started = time.monotonic()
        result = function(item)
        credit = min(_WARM_UP_SECONDS, credit + _QUICK_SECONDS - (time.monotonic() - started))
        yield result
        if credit < 0:
            yield from _pooled(function, items[done:])
            return


def _pooled(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    """Only a few chunks run ahead of the reader, so memory does not grow with the number of items."""
    chunk = max(1, min(32, len(items) // (4 * _THREADS)))
    pending: deque[Future[list[Any]]] = deque()
    pool = ThreadPoolExecutor(_THREADS)
    try:
        for start in range(0, len(items), chunk):
            pending.append(pool.submit(lambda part: list(map(function, part)), items[start : start + chunk]))
            if len(pending) > 2 * _THREADS:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
