"""Object detection."""

import torch
from torch import Tensor

from .dense import DenseTask


class Detect(DenseTask):
    _proposals: list[int]

    def compare(self, inputs: Tensor, labels: Tensor, flips: Tensor, step: int) -> Tensor:
        """Faster R-CNN's four losses, added up."""
        present = [self.batches.upload(rows[rows[:, 4] > 0]) for rows in labels]
        targets = [{"boxes": rows[:, :4], "labels": rows[:, 4].long()} for rows in present]
        roi_heads = self.model.roi_heads
        with (
            roi_heads.box_roi_pool.register_forward_pre_hook(self._count_proposals),
            roi_heads.box_predictor.cls_score.register_forward_hook(lambda *call: self.choose_head(call[-1], flips)),
        ):
            return torch.stack(list(self.model(inputs, targets).values())).sum()

    def rows_per_image(self, features: Tensor) -> list[int]:
        return self._proposals

    def _count_proposals(self, _: object, inputs: tuple[object, list[Tensor]]) -> None:
        self._proposals = list(map(len, inputs[1]))
