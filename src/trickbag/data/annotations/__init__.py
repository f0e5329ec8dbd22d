"""Boxes and masks, as labelling tools export them, read into an index like that of class folders."""

from .layouts import note_unread_labels, read_annotated, recognise
from .legend import IGNORED, Legend
from .samples import Annotated, AnnotatedIndex, Box, Boxed, Masked

__all__ = [
    "IGNORED",
    "Annotated",
    "AnnotatedIndex",
    "Box",
    "Boxed",
    "Legend",
    "Masked",
    "note_unread_labels",
    "read_annotated",
    "recognise",
]
