"""What the planner knows about the data."""

from collections import Counter
from dataclasses import dataclass
from statistics import median_low

from ..data.dataset import has_validation, training_pool
from ..data.decode import upright_size
from ..data.index import Index, Sample
from ..recipe import Recipe, Request

_HEADERS_READ = 200


@dataclass(frozen=True)
class Survey:
    task: str
    images: int  # That will be trained on, near enough.
    scored_images: int
    classes: list[str]
    imbalance: float  # The largest class over the smallest.
    shape: tuple[int, int]  # The median height and width.
    samples: list[Sample]  # Those that may be trained on.
    has_validation: bool
    masks: str | None = None  # What --masks chose.

    @property
    def side(self) -> int:
        """Of a square as large as a typical image."""
        return round((self.shape[0] * self.shape[1]) ** 0.5)

    @property
    def stretch(self) -> float:
        """A square of one side takes a typical image's shape at `side / stretch` by `side * stretch`."""
        return min(max(self.shape[1] / self.shape[0], 1 / 8), 8) ** 0.5

    @property
    def is_small(self) -> bool:
        return max(self.shape) <= 64


def survey(index: Index, request: Request) -> Survey:
    pool = training_pool(index)
    sizes = Counter(sample.label for sample in pool).values()
    examples = [sample.image for sample in pool[:: max(1, len(pool) // _HEADERS_READ)]]
    val_fraction = request.given.get("val_fraction", Recipe.val_fraction) or 0
    heights, widths = zip(*list(filter(None, map(upright_size, examples))) or [(224, 224)], strict=True)
    images = len(pool) if has_validation(index) else round(len(pool) * (1 - val_fraction))
    return Survey(
        task=index.task,
        images=max(2, images),
        scored_images=len(index.samples) - images,
        classes=index.classes,
        imbalance=max(sizes) / min(sizes),
        shape=(median_low(heights), median_low(widths)),
        samples=pool,
        has_validation=has_validation(index),
        masks=index.masks,
    )
