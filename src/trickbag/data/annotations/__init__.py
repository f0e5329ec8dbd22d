"""Boxes and masks, as labelling tools export them, read into an index like that of class folders."""

from .legend import IGNORED, Legend
from .reader import read_annotated
from .recognition import recognise, without_masks
from .samples import Annotated, AnnotatedIndex, Box, Boxed, Masked
from .sources import Sources

__all__ = [
    "IGNORED",
    "Annotated",
    "AnnotatedIndex",
    "Box",
    "Boxed",
    "Legend",
    "Masked",
    "Sources",
    "read_annotated",
    "recognise",
    "without_masks",
]
