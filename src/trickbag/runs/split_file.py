"""Writes split.json a few lines at a time: it lists every file of the data."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from ..data.dataset import Dataset
from ..data.index import Index
from ..formats import VERSION
from .card import Seen
from .folder import SPLIT, replacing

_LINES_AT_A_TIME = 4096


def write_split(folder: Path, index: Index, data: Dataset, seen: Seen) -> None:
    head = {"format_version": VERSION, "root": str(index.root)}
    tail = {"unreadable": data.unreadable, "leaked": data.leaked, "seen": seen.to_json()}
    with replacing(folder / SPLIT) as partial, partial.open("w") as file:
        file.write(json.dumps(head, indent=1).removesuffix("\n}"))
        for name, split in (("train", data.train), ("val", data.val), ("test", data.test)):
            file.write(f',\n "{name}": ')
            file.writelines(_inner_object((index.relative(sample), sample.label) for sample in split.samples))
        file.write(f",{json.dumps(tail, indent=1).removeprefix('{')}\n")


def _inner_object(pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    remaining, opening = iter(pairs), "{"
    while some := dict(islice(remaining, _LINES_AT_A_TIME)):
        yield f"{opening}\n  " + json.dumps(some, separators=(",\n  ", ": "))[1:-1]
        opening = ","
    yield "{}" if opening == "{" else "\n }"
