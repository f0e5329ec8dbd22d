"""What the planner knows about the data."""

from collections import Counter
from dataclasses import dataclass
from statistics import median_low

from ..data.dataset import has_validation, training_pool
from ..data.decode import upright_size
from ..data.index import Index

_HEADERS_READ = 200


@dataclass(frozen=True)
class Survey:
    images: int  # That will be trained on, near enough.
    classes: list[str]
    imbalance: float  # The largest class over the smallest.
    shape: tuple[int, int]  # The median height and width.

    @property
    def is_small(self) -> bool:
        return max(self.shape) <= 64


def survey(index: Index, val_fraction: float) -> Survey:
    pool = training_pool(index)
    sizes = Counter(sample.label for sample in pool).values()
    spread = pool[:: max(1, len(pool) // _HEADERS_READ)]
    shapes = [shape for sample in spread if (shape := upright_size(sample.path))] or [(224, 224)]
    heights, widths = zip(*shapes, strict=True)
    images = len(pool) if has_validation(index) else round(len(pool) * (1 - val_fraction))
    return Survey(
        max(2, images), index.classes, max(sizes) / min(sizes), (median_low(heights), median_low(widths))
    )
