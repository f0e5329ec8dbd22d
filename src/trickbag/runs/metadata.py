"""What a model carries besides its weights, in a run folder and in an exported file alike."""

import base64
import hashlib
from collections.abc import Iterable, Iterator, Set
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..data.annotations.legend import Legend
from ..data.index import DataOptions, Index
from ..data.preprocess import Preprocess
from ..formats import VERSION, check_version
from ..tasks import DEFAULT_TASK

_FINGERPRINT_BYTES = 5


@dataclass(frozen=True)
class Metadata:
    classes: list[str]
    preprocess: Preprocess
    temperature: float = 1.0
    task: str = DEFAULT_TASK
    legend: Legend | None = None  # How the training masks painted each class.
    masks: str | None = None  # These two are the options that the training data was read with.
    ignore: tuple[str, ...] = ()

    @property
    def data_options(self) -> DataOptions:
        inherited = frozenset(filter(None, (self.masks, *self.ignore)))
        return DataOptions(self.task, self.masks, ignore=self.ignore, inherited=inherited)

    def to_json(self) -> dict[str, Any]:
        fields = {"classes": self.classes, **asdict(self.preprocess), "temperature": self.temperature}
        legend = {"legend": self.legend.meanings} if self.legend else {}
        reading = {name: value for name in ("masks", "ignore") if (value := getattr(self, name))}
        return {"format_version": VERSION, "task": self.task, **fields, **legend, **reading}

    @classmethod
    def from_json(cls, stored: dict[str, Any], what: str) -> "Metadata":
        check_version(stored["format_version"], what)
        levels = stored["levels"] and tuple(stored["levels"])
        preprocess = Preprocess(tuple(stored["size"]), stored["resize"], stored["crop_fraction"], levels)
        legend = Legend(tuple(map(tuple, stored["legend"]))) if "legend" in stored else None
        task, masks, ignore = stored.get("task", DEFAULT_TASK), stored.get("masks"), tuple(stored.get("ignore", ()))
        return cls(stored["classes"], preprocess, stored["temperature"], task, legend, masks, ignore)


class Fingerprints(Set[bytes]):
    """The fingerprints of some digests, kept as sorted numbers. `in` takes a fingerprint or a whole digest."""

    def __init__(self, digests: Iterable[bytes] = ()) -> None:
        self._numbers = np.unique(_as_numbers(digests))

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[bytes]:
        return (int(number).to_bytes(_FINGERPRINT_BYTES) for number in self._numbers)

    def __contains__(self, digest: Any) -> bool:
        number = int.from_bytes(fingerprint(digest))
        place = self._numbers.searchsorted(number)
        return bool(place < len(self) and self._numbers[place] == number)

    def count(self, digests: Iterable[bytes]) -> int:
        return int(np.isin(_as_numbers(digests), self._numbers).sum())

    def pack(self) -> str:
        as_bytes = self._numbers.astype(">u8").view(np.uint8).reshape(-1, 8)
        return base64.b64encode(as_bytes[:, -_FINGERPRINT_BYTES:].tobytes()).decode()


class SeenImages:
    """Which pictures a model has met, as short hashes that reveal no name or pixel."""

    def __init__(self, data: str, trained: Iterable[bytes], validated: Iterable[bytes]) -> None:
        """`data` tells the run's own data from any other, wherever it has been moved. The others are digests."""
        self.data, self.trained, self.validated = data, Fingerprints(trained), Fingerprints(validated)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SeenImages) and self.to_json() == other.to_json()

    def to_json(self) -> dict[str, Any]:
        return {"data": self.data, "trained": self.trained.pack(), "validated": self.validated.pack()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "SeenImages":
        return cls(stored["data"], _unpack(stored["trained"]), _unpack(stored["validated"]))


def fingerprint(digest: bytes) -> bytes:
    return digest[:_FINGERPRINT_BYTES]


def data_identity(index: Index) -> str:
    """A hash of `ascii(sorted(relative paths))`, without making that text."""
    identity = hashlib.blake2b(b"[", digest_size=8)
    for place, name in enumerate(sorted([*map(index.relative, index.samples), *map(index.relative, index.excluded)])):
        identity.update(b", %a" % name if place else b"%a" % name)
    identity.update(b"]")
    return identity.hexdigest()


def _as_numbers(digests: Iterable[bytes]) -> np.ndarray:
    return np.fromiter(map(int.from_bytes, map(fingerprint, digests)), np.int64)


def _unpack(text: str) -> Iterator[bytes]:
    joined = base64.b64decode(text)
    return (joined[at : at + _FINGERPRINT_BYTES] for at in range(0, len(joined), _FINGERPRINT_BYTES))
