"""Names the formats of boxes and outlines that have no reader here."""

import re
from contextlib import suppress
from pathlib import Path

from ...errors import InputError
from ..folder_names import parsed
from ..index import evenly_spaced
from ..scan import Folder, stem_of

_FILES_TRIED = 50
_HEAD_BYTES = 4096
_FORMATS = (
    ("YOLO's format", ".txt", re.compile(rb"\A\W*\d+(\.0+)?([ \t,]+-?[\d.]+(e[-+]\d+)?){4}")),
    ("LabelMe's format", ".json", re.compile(rb'"(shapes|imagePath|imageData)"\s*:')),
)


def refuse_unread_formats(tree: Folder, other_way: str = "") -> None:
    """Refuse images that each have a file of labels: NAME.txt or NAME.jpg.json for NAME.jpg."""
    if not tree.all_other_files():
        return
    stems = set(map(stem_of, tree.all_images()))
    fix = f"Export boxes as COCO or Pascal VOC, and outlines as PNG masks.{other_way}"
    for name, suffix, pattern in _FORMATS:
        sidecars = [file for file in tree.files_ending(suffix) if stem_of(file.stem) in stems]
        for file in evenly_spaced(sidecars, _FILES_TRIED):
            if pattern.search(_head(file)):
                raise InputError(f"{file} is in {name}, which trickbag does not read. {fix}")
    for folder in tree.walk():
        if (said := parsed(folder.name)).role == "labels" and not said.subject and not folder.has_images():
            for file in folder.all_other_files():
                if file.suffix.lower() != ".xml" and stem_of(file.stem) in stems:
                    raise InputError(f"{file} holds labels in a format that trickbag does not read. {fix}")


def _head(file: Path) -> bytes:
    with suppress(OSError), file.open("rb") as opened:
        return opened.read(_HEAD_BYTES)
    return b""
