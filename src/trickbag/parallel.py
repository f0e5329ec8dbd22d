"""Several batches at once on a CPU, each on cores of its own.

Cores that share one batch wait for each other after every operator, and stall together when one of them is taken.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


@contextmanager
def batch_threads(most: int) -> Iterator[Map]:
    """Yield an ordered `map` over up to `most` threads. Autocast and `no_grad` are each thread's own to set."""
    cores = torch.get_num_threads()
    workers = max(count for count in range(1, most + 1) if cores % count == 0)
    if workers == 1:
        yield map
        return

    def take_cores() -> None:
        torch.get_num_threads()  # A thread's first call resets its count.
        torch.set_num_threads(cores // workers)

    def ordered(function: Callable[[Any], Any], items: Iterable[Any]) -> Generator[Any, None, None]:
        pending: deque[Future[Any]] = deque()
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:  # Nothing may still run when the caller hears of an error.
                future.cancel() or future.exception()

    torch.set_num_threads(cores // workers)  # Or the caller's idle threads would spin on the workers' cores.
    try:
        with ThreadPoolExecutor(workers, initializer=take_cores) as pool:
            yield ordered
    finally:
        torch.set_num_threads(cores)
