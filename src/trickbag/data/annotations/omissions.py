"""What a reader of annotations leaves out, gathered so that each kind is said once."""

from collections.abc import Iterable

from ...console import note
from ...errors import InputError, some_of
from ..index import SplitName


class SkippedFiles:
    def __init__(self) -> None:
        self.imageless: list[object] = []
        self.unlisted: list[object] = []
        self.described: set[str] = set()

    def unless_whole(
        self, annotation: object, image: str | None, splits: list[SplitName | None]
    ) -> list[SplitName | None]:
        """The splits that an annotation counts in: none if it lacks its image, or the lists leave it out."""
        if image is None:
            self.imageless.append(annotation)
            return []
        self.described.add(image)
        if not splits:
            self.unlisted.append(annotation)
        return splits

    def report(self, images: Iterable[str]) -> None:
        if self.imageless and not self.described:
            raise InputError(
                f"None of the annotations has its image: {some_of(self.imageless, 3)}. "
                "Give the folder that holds both, and name each mask or XML file like its image."
            )
        bare = [image for image in images if image not in self.described]
        for skipped, kind in (
            (self.imageless, "annotations without an image"),
            (self.unlisted, "annotations that no list in ImageSets names"),
            (bare, "images without an annotation"),
        ):
            if skipped and self.described:
                note(f"Left out {kind} ({len(skipped):,}): {some_of(skipped, 3)}.")
