"""Some labelling tools show a photo upright, and others ignore its EXIF orientation and show the stored pixels."""

from collections.abc import Sequence
from typing import NamedTuple

from ...console import note
from ...errors import some_of
from ..cache.catalog import remembered
from ..decode import Header, header


class Photo(NamedTuple):
    path: str
    shape: tuple[int, int]  # Upright.
    orientation: int
    fits_upright: bool  # Whether its labels have the shape of the upright image,
    fits_sideways: bool  # and of that image on its side.

    @property
    def is_labelled_as_stored(self) -> bool | None:
        """None where the shape cannot tell, as of a photo that is upside down or square."""
        return self.fits_sideways if self.orientation >= 5 and self.fits_upright != self.fits_sideways else None


def read_headers(paths: Sequence[str]) -> list[Header | None]:
    return [found and (tuple(found[0]), found[1]) for found in remembered(paths, "headers", header)]


def turns_of_labels(photos: Sequence[Photo]) -> list[int]:
    """The orientation that brings each photo's labels upright. Those that cannot tell follow the others."""
    told = {photo.is_labelled_as_stored for photo in photos} - {None}
    doubtful = [photo.path for photo in photos if photo.orientation > 1 and photo.is_labelled_as_stored is None]
    if doubtful and len(told) != 1:
        note(
            f"EXIF turns {len(doubtful):,} of the images, whose labels are taken to be drawn on them upright: "
            f"{some_of(doubtful, 3)}. If your labelling tool showed them otherwise, remove their EXIF orientation."
        )
    return [photo.orientation if photo.is_labelled_as_stored or told == {True} else 1 for photo in photos]
