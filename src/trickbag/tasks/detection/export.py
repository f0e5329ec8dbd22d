"""Faster R-CNN's prediction for one image, with fixed shapes: torchvision's proposals branch on the number of boxes."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.ops import clip_boxes_to_image

from .model import fixed_size_nms


class FixedDetector(nn.Module):
    def __init__(self, detector: Any, size: tuple[int, int]) -> None:
        super().__init__()
        self.detector, self.size = detector, size
        with torch.no_grad():
            batch, levels = detector.features(torch.zeros(1, 3, *size))
            self.anchors = detector.rpn.anchor_generator(batch, list(levels.values()))[0]

    def forward(self, image: Tensor) -> Tensor:
        _, levels = self.detector.features(image)
        proposals, is_real = self._propose(list(levels.values()))
        boxes, scores = self.detector.examine(levels, [proposals])
        return self.detector.select(boxes, scores * is_real[:, None], self.size)[None]

    def _propose(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        rpn = self.detector.rpn
        logits, deltas = rpn.head(levels)
        counts = [maps.numel() for maps in logits]
        logits, deltas = concat_box_prediction_layers(logits, deltas)
        best, of_level, start = [], [], 0
        for level, part in enumerate(logits.flatten().split(counts)):
            best.append(part.topk(min(len(part), rpn.pre_nms_top_n())).indices + start)
            of_level.append(torch.full_like(best[-1], level))
            start += len(part)
        chosen = torch.cat(best)
        boxes = clip_boxes_to_image(rpn.box_coder.decode_single(deltas[chosen], self.anchors[chosen]), self.size)
        scores = logits.flatten()[chosen].sigmoid()
        kept, is_real = fixed_size_nms(boxes, scores, torch.cat(of_level), rpn.nms_thresh, rpn.post_nms_top_n())
        return boxes[kept], is_real
