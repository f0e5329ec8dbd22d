"""glibc hands large blocks back to the system at once, so every batch would fault its pages in again."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_USUAL_MMAP_THRESHOLD = 2**25  # What glibc raises it to by itself, once large blocks have been freed.
_depth = 0


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """The setting is the whole process's, so it is only for the command line and for the length of a training run."""
    global _depth
    _set_thresholds(2**30, 2**30)
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        if not _depth:
            _set_thresholds(_USUAL_MMAP_THRESHOLD, 2 * _USUAL_MMAP_THRESHOLD)


def _set_thresholds(mmap: int, trim: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, mmap)
        mallopt(_M_TRIM_THRESHOLD, trim)
