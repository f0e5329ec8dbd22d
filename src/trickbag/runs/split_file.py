"""Writes split.json a few lines at a time: it lists every file of the data."""

import json
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ..data.dataset import Dataset
from ..data.index import Index
from ..formats import VERSION
from .folder import SPLIT, read_json, reading, replacing
from .locations import recall, remember, shareable
from .metadata import SeenImages

_LINES_AT_A_TIME = 4096


def write_split(folder: Path, index: Index, data: Dataset, seen: SeenImages) -> None:
    head: dict[str, Any] = {"format_version": VERSION, "root": shareable(index.root, folder)}
    if index.scattered:
        head["scattered"] = True
    prefix = str(index.root).rstrip(os.sep) + os.sep
    tail = {
        "unreadable": [message.replace(prefix, "", 1) for message in data.unreadable],
        "leaked": [path.removeprefix(prefix) for path in data.leaked],
        "seen": seen.to_json(),
    }
    remember(json.dumps([head["root"], tail["seen"]]), index.root)
    with replacing(folder / SPLIT) as partial, partial.open("w") as file:
        file.write(json.dumps(head, indent=1).removesuffix("\n}"))
        for name, split in (("train", data.train), ("val", data.val), ("test", data.test)):
            file.write(f',\n "{name}": ')
            file.writelines(_inner_object((index.relative(sample), sample.label) for sample in split.samples))
        file.write(f",{json.dumps(tail, indent=1).removeprefix('{')}\n")


def read_split_file(folder: Path) -> dict[str, Any]:
    """With the data's absolute path as its `root`."""
    with reading(folder / SPLIT):
        content = read_json(folder / SPLIT)
        written = (folder / Path(content["root"]).expanduser()).resolve()
        return content | {"root": str(recall(json.dumps([content["root"], content["seen"]])) or written)}


def read_seen(folder: Path) -> SeenImages:
    with reading(folder / SPLIT):
        return SeenImages.from_json(read_json(folder / SPLIT)["seen"])


def _inner_object(pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    remaining, opening = iter(pairs), "{"
    while some := dict(islice(remaining, _LINES_AT_A_TIME)):
        yield f"{opening}\n  " + json.dumps(some, separators=(",\n  ", ": "))[1:-1]
        opening = ","
    yield "{}" if opening == "{" else "\n }"
