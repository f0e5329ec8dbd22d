"""A finished run as the teacher of another."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.cache.build import cached
from ..data.dataset import Split
from ..errors import InputError, some_of
from ..inference.run import Run
from ..models.spec import Normalize
from ..runs.metrics import scores


class Teacher:
    def __init__(self, path: Path, classes: list[str], device: str) -> None:
        self.run, self.classes = Run.open(path, device), classes
        if self.run.metadata.task != "classify":
            raise InputError(f"The teacher {path} was trained to {self.run.metadata.task}. Give a classifier's run.")
        numbers = {name: number for number, name in enumerate(self.run.classes)}
        if unknown := [name for name in classes if name not in numbers]:
            raise InputError(
                f"The teacher {path} does not know the class {some_of(unknown)}. Train it on the same classes."
            )
        self.columns = np.array([numbers[name] for name in classes])
        self._columns = torch.from_numpy(self.columns).to(self.run.device)
        self._normalize = Normalize(self.run.spec).to(self.run.device)

    def top1(self, val: Split) -> float:
        """Its own score on the student's validation images."""
        store = cached(
            [sample.path for sample in val.samples], self.run.metadata.preprocess, None, "Caching val images"
        )
        logits = self.run.logits(store.images(range(len(val))), len(val), "Scoring the teacher")
        return scores(logits[:, self.columns], val.labels(self.classes))["top1"]

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """Logits in the student's class order, for the student's crops from 0 to 1."""
        size = self.run.metadata.preprocess.size
        if images.shape[2:] != size:
            images = F.interpolate(images, size, mode="bilinear", antialias=images.shape[2] > size[0])
        return self.run.model(self._normalize(images)).float().index_select(1, self._columns)
