"""The largest input that is accepted."""

from pathlib import Path

from rich.filesize import decimal as in_units

from ..errors import InputError

MOST_PIXELS = 178_000_000  # Just under Pillow's own limit, which other code may lift.
MOST_CLASSES = 100_000
LARGEST_LABEL_FILE = 2 * 10**9


def check_class_count(count: int, source: Path) -> None:
    if count > MOST_CLASSES:
        raise InputError(
            f"{source} has {count:,} classes, and the limit is {MOST_CLASSES:,}. "
            "Check that the labels name classes and not single images, or merge the rare classes."
        )


def check_label_file(path: Path) -> None:
    """Call before reading it. Raises OSError as reading would."""
    if (size := path.stat().st_size) > LARGEST_LABEL_FILE:
        raise InputError(
            f"{path} has {in_units(size)}, and the limit for a label file is {in_units(LARGEST_LABEL_FILE)}. "
            "Remove the fields that are not needed, or use a part of the data."
        )
