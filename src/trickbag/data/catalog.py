"""What decoding found out about each file. It is small, and is cached even where the pixels are not."""

import io
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from .decode import Inaccessible, Levels, Unreadable
from .digests import DIGEST
from .preprocess import Picture

BYTES_AN_IMAGE = 24  # In the stored form.


@dataclass
class Catalog:
    shapes: np.ndarray  # (N, 2); zeros for an unreadable file
    digests: np.ndarray
    levels: set[Levels] = field(default_factory=set)
    unreadable: dict[int, str] = field(default_factory=dict)
    inaccessible: list[int] = field(default_factory=list)  # Unreadable, but perhaps only for the moment.

    @classmethod
    def blank(cls, count: int) -> "Catalog":
        return cls(np.zeros((count, 2), np.int64), np.zeros(count, DIGEST))

    @property
    def pixel_bytes(self) -> int:
        return 3 * int(self.shapes.prod(1).sum())

    def record(self, row: int, picture: Picture | Unreadable) -> None:
        if isinstance(picture, Unreadable):
            self.unreadable[row] = str(picture)
            if isinstance(picture, Inaccessible):
                self.inaccessible.append(row)
        else:
            self.shapes[row], self.digests[row] = picture.pixels.shape[:2], picture.digest
            if picture.levels:
                self.levels.add(picture.levels)

    def to_bytes(self) -> bytes:
        facts = [sorted(self.levels), self.unreadable, self.inaccessible]
        return pack(facts, shapes=self.shapes.astype(np.int32), digests=self.digests)

    @classmethod
    def load(cls, path: Path) -> "Catalog | None":
        if not (stored := unpack(path, "shapes", "digests")):
            return None
        (levels, unreadable, inaccessible), shapes, digests = stored
        messages = {int(row): message for row, message in unreadable.items()}
        return cls(shapes.astype(np.int64), digests, {(low, high) for low, high in levels}, messages, inaccessible)


def pack(facts: Any, **arrays: Any) -> bytes:
    """An archive of `facts`, as JSON, and of arrays."""
    file = io.BytesIO()
    np.savez(file, facts=json.dumps(facts).encode(), **arrays)
    return file.getvalue()


def unpack(path: Path, *arrays: str) -> list[Any] | None:
    """The facts, then the named arrays. None if the file is missing or damaged, which its checksums show."""
    try:
        with path.open("rb") as file, np.load(file) as stored:
            return [json.loads(stored["facts"].item()), *(stored[name] for name in arrays)]
    except (OSError, ValueError, EOFError, KeyError, RuntimeError, BadZipFile):
        return None
