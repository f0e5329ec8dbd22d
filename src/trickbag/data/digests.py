"""Many pictures' digests in one array, at a fifth of a list's memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

DIGEST = np.dtype("V16")
_AT_A_TIME = 4096


class Digests(Sequence[bytes]):
    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, rows: Any) -> Any:
        """Bytes for a number, and `Digests` for a slice or an array of rows."""
        found = self.array[rows]
        return Digests(found) if found.ndim else found.tobytes()

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, len(self), _AT_A_TIME):
            yield from self.array[start : start + _AT_A_TIME].tolist()

    def __add__(self, other: "Digests") -> "Digests":
        return Digests(np.concatenate([self.array, other.array]))
