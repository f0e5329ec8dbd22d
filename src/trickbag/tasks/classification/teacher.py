"""A finished run as the teacher of another."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...data.dataset import Split, read_split
from ...errors import InputError, some_of
from ...inference.run import Run
from ...models.spec import Normalize
from ...runs.config import read_config
from .outputs import scores


def teacher_columns(path: Path, classes: list[str]) -> np.ndarray:
    """The place of each of the student's classes among the teacher's."""
    spec, metadata = read_config(path)
    if spec.head:
        raise InputError(f"The teacher {path} was trained to {metadata.task}. Give a classifier's run.")
    numbers = {name: number for number, name in enumerate(metadata.classes)}
    if unknown := [name for name in classes if name not in numbers]:
        raise InputError(
            f"The teacher {path} does not know the class {some_of(unknown)}. Train it on the same classes."
        )
    return np.array([numbers[name] for name in classes])


class Teacher:
    def __init__(self, path: Path, classes: list[str], device: str) -> None:
        self.run, self.classes, self.columns = Run.open(path, device), classes, teacher_columns(path, classes)
        self._columns = torch.from_numpy(self.columns).to(self.run.device)
        self._normalize = Normalize(self.run.spec).to(self.run.device)

    def top1(self, val: Split) -> float:
        """Its own score on the student's validation images."""
        images = read_split(val.samples, self.run.metadata.preprocess, None, "Caching val images")
        logits = self.run.logits(images.views(), len(images), "Scoring the teacher")
        return scores(logits[:, self.columns], images.labels(self.classes))["top1"]

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """Logits in the student's class order, for the student's crops from 0 to 1."""
        size = self.run.metadata.preprocess.size
        if images.shape[2:] != size:
            images = F.interpolate(images, size, mode="bilinear", antialias=images.shape[2] > size[0])
        return self.run.model(self._normalize(images)).float().index_select(1, self._columns)
