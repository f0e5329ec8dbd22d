"""A file of pixels, mapped into memory."""

import mmap
from pathlib import Path

import numpy as np

_LONGEST_REQUEST = 128 * 1024  # Linux cuts longer ones down to the disk's read-ahead.


class MappedPixels:
    def __init__(self, path: Path, size: int) -> None:
        # Read-only: a writable or copy-on-write mapping counts as memory, and one larger than memory is refused.
        with path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
        self.array = np.frombuffer(self._mapping, np.uint8).reshape(-1, 3)

    @classmethod
    def open(cls, path: Path, size: int) -> "MappedPixels | None":
        """None unless the file is there, with that size."""
        try:
            return cls(path, size) if path.stat().st_size == size else None
        except (OSError, ValueError):
            return None

    def is_whole(self) -> bool:
        """Touching a part that has been cut off would kill the process. Deleting the file does no harm."""
        try:
            return self._mapping.size() >= len(self._mapping)
        except OSError:
            return False

    def read_ahead(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Have the disk fetch just these pixels, all at once.

        Left alone, the system waits for each image in turn, and reads far more around it than it needs.
        """
        if hasattr(mmap, "MADV_WILLNEED"):
            firsts = 3 * starts // mmap.PAGESIZE * mmap.PAGESIZE
            for first, end in zip(firsts.tolist(), (3 * (starts + lengths)).tolist(), strict=True):
                for place in range(first, end, _LONGEST_REQUEST):
                    self._mapping.madvise(mmap.MADV_WILLNEED, place, min(_LONGEST_REQUEST, end - place))
