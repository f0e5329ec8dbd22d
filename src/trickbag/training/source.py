"""A run's images. The runs of a study share one source, which spares each of them a look at every file."""

from ..data.dataset import Dataset, StoredSplit, prepare
from ..data.index import Index
from ..data.preprocess import Preprocess
from ..deadline import Deadline
from ..runs.metadata import Fingerprints
from .inventory import Entries, checksum


class DataSource:
    """It keeps only the data that was asked for last, so that the cache may evict the rest."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.stored_split: StoredSplit | None = None  # That of the run which is being resumed.
        self.near_copies = True
        self._settings: object = None
        self._data: Dataset | None = None
        self._checksum: int | None = None

    def prepare(
        self,
        preprocess: Preprocess,
        zoom: float,
        val_fraction: float | None,
        known: Fingerprints,
        deadline: Deadline | None,
    ) -> Dataset:
        """`known` are the pictures that the starting weights or the teacher were trained on."""
        settings = preprocess, zoom, val_fraction, known.pack()
        if self._data is None or settings != self._settings:
            self._settings, self._data, self._checksum = settings, None, None
            self._data = prepare(
                self.index,
                preprocess,
                zoom,
                val_fraction,
                deadline,
                known.__contains__,
                self.stored_split,
                self.near_copies,
            )
        return self._data

    def checksum(self, entries: Entries) -> int:
        """`entries` lists the data that was prepared last, and is read only once for it."""
        if self._checksum is None:
            self._checksum = checksum(entries)
        return self._checksum
