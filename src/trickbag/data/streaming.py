"""Images that are not in the cache, decoded from their files whenever they are needed."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ..errors import InputError
from .catalog import Catalog
from .decode import Inaccessible, Unreadable
from .preprocess import Picture, Preprocess

_PAUSES = (0.1, 0.5, 2.0)  # Seconds before each new try: a network drive may only have stumbled.


class Stream:
    def __init__(self, paths: Sequence[str], preprocess: Preprocess, zoom: float | None, catalog: Catalog) -> None:
        self.paths, self.preprocess, self.zoom, self.catalog = paths, preprocess, zoom, catalog
        self._background = ThreadPoolExecutor(1)
        self._ahead: tuple[np.ndarray, Future[list[np.ndarray]]] | None = None

    def images(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        if self._ahead and np.array_equal(self._ahead[0], rows):
            (_, decoding), self._ahead = self._ahead, None
            return iter(decoding.result())
        return self._read(rows)

    def read_ahead(self, rows: np.ndarray) -> None:
        self._ahead = rows, self._background.submit(list, self._read(rows))

    def _read(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        pictures = self.preprocess.read([self.paths[row] for row in rows], self.zoom)
        for row, picture in zip(rows, pictures, strict=True):
            yield self._checked(row, picture)

    def _checked(self, row: int, picture: Picture | Unreadable) -> np.ndarray:
        """Only the picture that the file held at the start will do."""
        if not self.catalog.shapes[row, 0]:
            return np.zeros((0, 0, 3), np.uint8)
        for pause in _PAUSES:
            if isinstance(picture, Inaccessible):
                time.sleep(pause)
                (picture,) = self.preprocess.read([self.paths[row]], self.zoom)
        if isinstance(picture, Unreadable):
            problem = f"{picture} It could be read at the start"
        elif picture.digest != self.catalog.digests[row].tobytes():
            problem = f"{self.paths[row]} holds another picture than at the start"
        else:
            return picture.pixels
        raise InputError(f"{problem}, and it is not in the cache. Put it back as it was, or start anew.")
