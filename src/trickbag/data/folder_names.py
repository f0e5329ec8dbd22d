"""What the name of a folder says about its files: train_images, ValMasks, ann_dir, test2017."""

import re
from collections import Counter
from functools import lru_cache
from typing import Literal, NamedTuple

from .index import SplitName, nfc, split_named

_IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpegimages"})
_LABEL_WORDS = frozenset(
    {"annotation", "annotations", "annot", "ann", "anns", "label", "labels", "mask", "masks", "gt", "groundtruth"}
    | {"segmentationclass", "segmentation", "segmentations", "seg", "segs", "trimaps", "target", "targets"}
)
_FILLERS = frozenset({"set", "data", "dataset", "split", "dir"})


class FolderName(NamedTuple):
    split: SplitName | None
    role: Literal["images", "labels"] | None
    rest: tuple[str, ...]  # The other words and numbers.

    @property
    def subject(self) -> tuple[str, ...]:
        """The other words, without a year or a count."""
        return tuple(word for word in self.rest if not word.isdecimal())

    @property
    def is_just_images(self) -> bool:
        return self.role == "images" and not self.subject


@lru_cache(maxsize=4096)
def parsed(name: str) -> FolderName:
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", nfc(name)).casefold()
    text = re.sub(r"(ground)[\W_](truth)s?|(segmentation)[\W_](class)", r"\1\2\3\4", text)
    text = re.sub(r"^(train|val|test)(?=set|data|annot|image|mask|label)", r"\1 ", text)
    words = [word for word in re.findall(r"[^\W\d_]+|\d+", text) if word not in _FILLERS]
    splits = set(filter(None, map(split_named, words)))
    split = splits.pop() if len(splits) == 1 else None
    rest = [word for word in words if not (split and split_named(word))]
    return FolderName(
        split,
        "labels" if _LABEL_WORDS.intersection(rest) else "images" if _IMAGE_WORDS.intersection(rest) else None,
        tuple(word for word in rest if word not in _LABEL_WORDS and word not in _IMAGE_WORDS),
    )


def split_of_folder(name: str) -> SplitName | None:
    """As in train2017 and cell_images_val, but not in test_tube."""
    said = parsed(name)
    return said.split if said.role or not said.subject else None


def splits_among(names: list[str]) -> dict[str, SplitName]:
    """Of folders side by side, those that are splits.

    A longer name could be a class, as bullet_train is. It counts beside its like: cats_train with cats_test.
    """
    splits = {name: split for name in names if (split := parsed(name).split)}
    subjects = Counter(subject for subject, _ in {(parsed(name).subject, split) for name, split in splits.items()})
    return {name: split for name, split in splits.items() if split_named(name) or subjects[parsed(name).subject] > 1}
