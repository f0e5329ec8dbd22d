"""Boxes and masks, as labelling tools export them, read into an index like that of class folders."""

from .layouts import read_annotated, recognise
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
    "read_annotated",
    "recognise",
]
