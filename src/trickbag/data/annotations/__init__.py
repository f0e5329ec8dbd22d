"""Boxes and masks, as labelling tools export them, read into an index like that of class folders."""

from .legend import IGNORED, Legend
from .mask_search import mask_files
from .reader import read_annotated
from .recognition import recognise, without_masks
from .samples import Annotated, AnnotatedIndex, Box, Boxed, Masked

__all__ = [
    "IGNORED",
    "Annotated",
    "AnnotatedIndex",
    "Box",
    "Boxed",
    "Legend",
    "Masked",
    "mask_files",
    "read_annotated",
    "recognise",
    "without_masks",
]
