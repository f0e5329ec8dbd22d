"""What decoding found out about each file. It is small, and is cached even where the pixels are not."""

import io
import json
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ..decode import Inaccessible, Unreadable
from ..deep import Levels
from ..digests import DIGEST
from ..preprocess import THUMBNAIL_SIDE, Picture
from ..threads import map_in_threads
from .entries import CATALOG, Lease, entry_for

BYTES_PER_IMAGE = 28 + THUMBNAIL_SIDE**2  # In the stored form.


@dataclass
class Catalog:
    shapes: np.ndarray  # (N, 2); zeros for an unreadable file
    digests: np.ndarray
    checksums: np.ndarray  # The CRC-32 of each image's cached pixels.
    thumbnails: np.ndarray  # (N, side, side), for finding near copies.
    levels: Counter[Levels] = field(default_factory=Counter)  # How many deep images fit each range.
    unreadable: dict[int, str] = field(default_factory=dict)
    inaccessible: list[int] = field(default_factory=list)  # Unreadable, but perhaps only for the moment.

    @classmethod
    def blank(cls, count: int) -> "Catalog":
        thumbnails = np.zeros((count, THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.uint8)
        return cls(np.zeros((count, 2), np.int64), np.zeros(count, DIGEST), np.zeros(count, np.uint32), thumbnails)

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
            self.checksums[row], self.thumbnails[row] = zlib.crc32(picture.pixels.data), picture.thumbnail
            if picture.levels:
                self.levels[picture.levels] += 1

    def to_bytes(self) -> bytes:
        facts = [sorted(self.levels.items()), self.unreadable, self.inaccessible]
        arrays = {"digests": self.digests, "checksums": self.checksums, "thumbnails": self.thumbnails}
        return pack(facts, shapes=self.shapes.astype(np.int32), **arrays)

    @classmethod
    def load(cls, path: Path) -> "Catalog | None":
        if not (stored := unpack(path, "shapes", "digests", "checksums", "thumbnails")):
            return None
        (levels, unreadable, inaccessible), shapes, digests, checksums, thumbnails = stored
        messages = {int(row): message for row, message in unreadable.items()}
        counts = Counter({(low, high): count for (low, high), count in levels})
        return cls(shapes.astype(np.int64), digests, checksums, thumbnails, counts, messages, inaccessible)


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


def remembered(paths: Sequence[str], purpose: str, read: Callable[[str], Any]) -> list[Any]:
    """What `read` says of each file, in JSON's types. None is not trusted to last: that file is read again."""
    if not paths:
        return []
    facts = cached_json(entry_for(paths, purpose), lambda: list(map_in_threads(read, paths)))
    return [read(path) if fact is None else fact for path, fact in zip(paths, facts, strict=True)]


def cached_json(entry: Path, compute: Callable[[], Any]) -> Any:
    """What the cache's `entry` holds; it is computed and stored if need be."""
    stored = unpack(entry / CATALOG)
    facts = stored[0] if stored else compute()
    with suppress(OSError, NotImplementedError):  # The second: a file system without locks.
        lease = Lease(entry)  # It also marks the entry as recently used.
        if not stored:
            lease.write_catalog(pack(facts))
    return facts
