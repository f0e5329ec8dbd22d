"""The frozen stages' output, handed from run to run on the same images. No seed changes it."""

import torch
from torch import Tensor


class FeatureMemo:
    """It holds the last run's only, so a study needs no more memory than a run."""

    def __init__(self) -> None:
        self._kept: tuple[object, Tensor, float] | None = None
        self.seconds_saved = 0.0

    def keep(self, frame: object, features: Tensor, seconds: float) -> None:
        self._kept = frame, features, seconds

    def recall(self, frame: object, first_rows: Tensor) -> Tensor | None:
        """`frame` says how the images are cut. That the first rows are equal shows that the stages are."""
        if self._kept and self._kept[0] == frame and torch.equal(self._kept[1][: len(first_rows)], first_rows):
            self.seconds_saved += self._kept[2]
            return self._kept[1]
        self._kept = None
        return None
