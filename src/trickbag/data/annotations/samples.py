"""Images with boxes or a mask. Their `label` is their rarest class, which the split and --balance go by."""

from dataclasses import dataclass
from typing import NamedTuple

from ..index import Sample


class Box(NamedTuple):
    label: str
    corners: tuple[float, ...]  # Left, top, right and bottom, in pixels.
    difficult: bool = False  # Trained on, but neither demanded nor punished in scoring.
    crowd: bool = False  # Many objects in one box: not trained on. No box within it counts in scoring.


@dataclass(frozen=True, slots=True, kw_only=True)
class Annotated(Sample):
    annotation: str  # The annotation file, or the mask.
    shape: tuple[int, int]  # Of the upright image; (1, 1) if it is unreadable.
    present: tuple[str, ...]
    content: bytes  # It changes when the labels do.

    @property
    def labels(self) -> tuple[str, ...]:
        return self.present

    @property
    def signature(self) -> str:
        return "\t".join(self.present)

    def may_copy(self, other: Sample) -> bool:
        """Two frames of one camera may differ by just a small object."""
        return self.signature == other.signature

    def checksum_input(self, split: str) -> bytes:
        return split.encode() + self.content


@dataclass(frozen=True, slots=True, kw_only=True)
class Boxed(Annotated):
    boxes: tuple[Box, ...]

    @property
    def can_be_scored(self) -> bool:
        return any(not (box.difficult or box.crowd) for box in self.boxes)


@dataclass(frozen=True, slots=True, kw_only=True)
class Masked(Annotated):
    orientation: int  # The image's EXIF orientation if the mask was drawn on its stored pixels, else 1.
