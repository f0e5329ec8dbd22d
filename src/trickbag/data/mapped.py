"""A file of pixels, mapped into memory."""

import mmap
import zlib
from pathlib import Path

import numpy as np

_IMAGES_TRIED = 16
_LONGEST_REQUEST = 128 * 1024  # Linux cuts longer ones down to the disk's read-ahead.


class MappedPixels:
    def __init__(self, path: Path, sizes: np.ndarray, checksums: np.ndarray) -> None:
        """Each image's bytes, and their CRC-32."""
        # Read-only: a writable or copy-on-write mapping counts as memory, and one larger than memory is refused.
        with path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), int(sizes.sum()), access=mmap.ACCESS_READ)
        self.path, self.array = path, np.frombuffer(self._mapping, np.uint8).reshape(-1, 3)
        self._edges, self._checksums = np.append(0, sizes.cumsum()), checksums
        self._is_checked = np.zeros(len(sizes), dtype=bool)

    @classmethod
    def open(cls, path: Path, sizes: np.ndarray, checksums: np.ndarray) -> "MappedPixels | None":
        """None unless the file is there, with the right size, and a few images from all over it are right."""
        try:
            mapped = cls(path, sizes, checksums) if path.stat().st_size == sizes.sum() else None
        except (OSError, ValueError):
            return None
        return mapped if mapped and mapped.is_intact(np.linspace(0, len(sizes) - 1, _IMAGES_TRIED, dtype=int)) else None

    def is_intact(self, rows: np.ndarray) -> bool:
        """Each image is checked on its first use, so that a file larger than memory is not read twice."""
        try:
            # Touching a part that has been cut off would kill the process. Deleting the file does no harm.
            if self._mapping.size() < len(self._mapping):
                return False
        except OSError:
            return False
        new, content = rows[~self._is_checked[rows]], self.array.ravel().data
        spans = zip(self._edges[new].tolist(), self._edges[new + 1].tolist(), strict=True)
        if [zlib.crc32(content[start:end]) for start, end in spans] != self._checksums[new].tolist():
            return False
        self._is_checked[new] = True
        return True

    def read_ahead(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Have the disk fetch just these pixels, all at once.

        Left alone, the system waits for each image in turn, and reads far more around it than it needs.
        """
        if hasattr(mmap, "MADV_WILLNEED"):
            firsts = 3 * starts // mmap.PAGESIZE * mmap.PAGESIZE
            for first, end in zip(firsts.tolist(), (3 * (starts + lengths)).tolist(), strict=True):
                for place in range(first, end, _LONGEST_REQUEST):
                    self._mapping.madvise(mmap.MADV_WILLNEED, place, min(_LONGEST_REQUEST, end - place))
