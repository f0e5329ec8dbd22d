"""Writes one entry of the cache. When something is in the way, it notes what and writes no more pixels."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, Self

import numpy as np

from .catalog import Catalog
from .entries import GROWING_PIXELS, PIXELS, Lease, NoRoom, cache_folder, disk_nearly_full, usable_disk_space

_BYTES_BETWEEN_LOOKS_AT_THE_DISK = 64 * 10**6
_GROWTH = 1.05  # Of the room reserved, when the images turn out larger than expected.


class CacheWriter:
    def __init__(self) -> None:
        self.lease: Lease | None = None
        self.obstacle: str | None = None
        self._file: BinaryIO | None = None
        self._written = self._reserved = self._looked_at = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._discard()

    @contextmanager
    def giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except NoRoom as error:
            self.obstacle = str(error)
        except (OSError, NotImplementedError) as error:  # The second: a file system without locks.
            cause = getattr(error, "strerror", None) or error
            self.obstacle = f"{cache_folder()} cannot be written ({cause}). TRICKBAG_CACHE chooses another folder"
        if self.obstacle:
            self._discard()

    def begin(self, expected_bytes: int) -> None:
        if self.lease and not self.obstacle:
            with self.giving_up_on_failure():
                # Never written over: another process may have it mapped.
                for name in (PIXELS, GROWING_PIXELS):
                    (self.lease.entry / name).unlink(missing_ok=True)
                self._reserve(expected_bytes)
                self._file = (self.lease.entry / GROWING_PIXELS).open("r+b")

    def add(self, pixels: np.ndarray) -> None:
        if self._file:
            with self.giving_up_on_failure():
                self._written += pixels.nbytes
                if self._written > self._reserved:
                    self._reserve(round(self._written * _GROWTH))
                if self._written > self._looked_at + _BYTES_BETWEEN_LOOKS_AT_THE_DISK:
                    self._looked_at = self._written
                    if usable_disk_space() < 0:
                        raise disk_nearly_full()
                self._file.write(pixels.data)

    def finish(self, catalog: Catalog) -> None:
        """The pixels get their name only when they are whole and on disk, and count only with a catalog."""
        if not self.lease:
            return
        entry = self.lease.entry
        if self._file:
            with self.giving_up_on_failure():
                self._file.truncate(self._written)
                os.fsync(self._file)
                self._file.close()
                (entry / GROWING_PIXELS).replace(entry / PIXELS)
        self.lease.write_catalog(catalog.to_bytes())

    def _reserve(self, size: int) -> None:
        assert self.lease
        self.lease.reserve(GROWING_PIXELS, size)
        self._reserved = size

    def _discard(self) -> None:
        file, self._file = self._file, None
        if file and self.lease:
            with suppress(OSError):
                file.close()
            with suppress(OSError):
                (self.lease.entry / GROWING_PIXELS).unlink()
