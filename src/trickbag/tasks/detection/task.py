"""Training a detector: its boxes in each window, and Faster R-CNN's losses."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...reparam import fuse
from ...training.setup import Setup
from ..dense.batches import DenseBatches
from ..dense.fpn import FPN, Head
from ..dense.task import DenseTask
from .defaults import DetectionRules
from .export import FixedDetector
from .model import Detector

_MIN_VISIBLE_SHARE = 0.25


class BoxBatches(DenseBatches):
    def labels_in(self, chosen: np.ndarray, windows: np.ndarray, size: tuple[int, int]) -> Tensor:
        """(N, boxes, 5) on the host: left, top, right, bottom, and the class counted from 1; 0 in unused rows."""
        numbers = {name: number for number, name in enumerate(self.classes, 1)}
        samples = [self.samples[number] for number in chosen]
        labels = np.zeros((len(chosen), max(len(sample.boxes) for sample in samples), 5), dtype=np.float32)
        for row, (sample, window) in enumerate(zip(samples, windows, strict=True)):
            boxes = [box for box in sample.boxes if not box.crowd]
            points = np.array([box.corners for box in boxes]).reshape(-1, 2, 2) / sample.shape[::-1]
            points = np.sort((points - window[1::-1]) / window[:1:-1], axis=1) * size[::-1]
            inside = points.clip(0, size[::-1])
            sides, whole_sides = inside[:, 1] - inside[:, 0], points[:, 1] - points[:, 0]
            is_seen = (sides.prod(1) >= _MIN_VISIBLE_SHARE * whole_sides.prod(1)) & (sides.min(1, initial=1) > 0.1)
            labels[row, : len(boxes), :4] = inside.reshape(-1, 4)
            labels[row, : len(boxes), 4] = is_seen * [numbers[box.label] for box in boxes]
        return torch.from_numpy(labels)


class Detection(DenseTask):
    rules, head_title, template = DetectionRules(), "Faster R-CNN", Path(__file__).with_name("detection.html")
    class_layers, background_classes = "roi_heads.box_predictor.", 1
    model: Any

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.batches = BoxBatches(self.data, self.recipe, self.hardware.device)
        self._proposals: list[int] = []

    @classmethod
    def with_head(cls, fpn: FPN, head: Head, class_count: int) -> nn.Module:
        sizes = tuple(map(tuple, head["anchor_sizes"]))
        return Detector(fpn, class_count, sizes, head["anchor_ratios"], head["proposals"], head["most_boxes"])

    @classmethod
    def fuse(cls, model: Any, example: Tensor) -> nn.Module:
        """What lies between these two parts depends on the boxes, and cannot be traced."""
        parts = {model.backbone: example, model.roi_heads.box_head: model.pooled_example()}
        return copy.deepcopy(model, {id(part): fuse(part, inputs) for part, inputs in parts.items()})

    @classmethod
    def for_onnx(cls, model: nn.Module, size: tuple[int, int]) -> nn.Module:
        return FixedDetector(model, size)

    def head_loss(self, inputs: Tensor, labels: Tensor, flips: Tensor, step: int) -> Tensor:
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
