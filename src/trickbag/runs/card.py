"""What a model carries besides its weights, in a run folder and in an exported file alike."""

import base64
import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from ..data.index import Index
from ..data.preprocess import Preprocess
from ..formats import VERSION, check_version

_FINGERPRINT_BYTES = 5


@dataclass(frozen=True)
class Card:
    classes: list[str]
    preprocess: Preprocess
    temperature: float = 1.0

    def to_json(self) -> dict[str, Any]:
        fields = {"classes": self.classes, **asdict(self.preprocess), "temperature": self.temperature}
        return {"format_version": VERSION, **fields}

    @classmethod
    def from_json(cls, stored: dict[str, Any], what: str) -> "Card":
        check_version(stored["format_version"], what)
        levels = stored["levels"] and tuple(stored["levels"])
        preprocess = Preprocess(tuple(stored["size"]), stored["resize"], stored["crop_fraction"], levels)
        return cls(stored["classes"], preprocess, stored["temperature"])


@dataclass(frozen=True)
class Seen:
    """Which pictures a model has met, as short hashes that reveal no name or pixel."""

    data: str  # Tells the run's own data from any other, wherever it has been moved.
    trained: frozenset[bytes]
    validated: frozenset[bytes]

    def to_json(self) -> dict[str, Any]:
        return {"data": self.data, "trained": _pack(self.trained), "validated": _pack(self.validated)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Seen":
        return cls(stored["data"], _unpack(stored["trained"]), _unpack(stored["validated"]))

    def count_trained(self, digests: Iterable[bytes]) -> int:
        return sum(fingerprint(digest) in self.trained for digest in digests)


def fingerprint(digest: bytes) -> bytes:
    return digest[:_FINGERPRINT_BYTES]


def data_identity(index: Index) -> str:
    listing = sorted(map(index.relative, index.samples))
    return hashlib.blake2b(ascii(listing).encode(), digest_size=8).hexdigest()


def _pack(fingerprints: frozenset[bytes]) -> str:
    return base64.b64encode(b"".join(sorted(fingerprints))).decode()


def _unpack(text: str) -> frozenset[bytes]:
    joined = base64.b64decode(text)
    return frozenset(joined[at : at + _FINGERPRINT_BYTES] for at in range(0, len(joined), _FINGERPRINT_BYTES))
