"""Object detection."""

import torch
from torch import Tensor

from .dense import DenseTask


class Detect(DenseTask):
    def compare(self, inputs: Tensor, labels: Tensor, step: int) -> Tensor:
        """Faster R-CNN's four losses, added up."""
        present = [self.batches.upload(rows[rows[:, 4] > 0]) for rows in labels]
        targets = [{"boxes": rows[:, :4], "labels": rows[:, 4].long()} for rows in present]
        return torch.stack(list(self.model(inputs, targets).values())).sum()
