"""Faster R-CNN's prediction for one image, with fixed shapes. torchvision's own branches on the number of boxes."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.ops import clip_boxes_to_image

_CANDIDATES_A_BOX = 20
_SMALLEST_SIDE = 1e-2  # torchvision's


class FixedDetector(nn.Module):
    def __init__(self, detector: Any, size: tuple[int, int]) -> None:
        super().__init__()
        self.detector, self.size = detector, size
        with torch.no_grad():
            batch, levels = detector.features(torch.zeros(1, 3, *size))
            self.anchors = detector.rpn.anchor_generator(batch, list(levels.values()))[0]

    def forward(self, image: Tensor) -> Tensor:
        heads, most = self.detector.roi_heads, self.detector.most_boxes
        _, levels = self.detector.features(image)
        proposals, is_real = self._propose(list(levels.values()))
        logits, deltas = heads.box_predictor(heads.box_head(heads.box_roi_pool(levels, [proposals])))
        boxes = heads.box_coder.decode_single(deltas, proposals)[:, 4:].reshape(-1, 4)
        scores = logits.softmax(1)[:, 1:] * is_real[:, None]
        class_count = scores.shape[1]
        scores, best = scores.flatten().topk(min(scores.numel(), _CANDIDATES_A_BOX * most))
        boxes, classes = clip_boxes_to_image(boxes[best], self.size), best % class_count
        scores = scores * (scores > heads.score_thresh) * _has_sides(boxes, _SMALLEST_SIDE)
        kept, is_real = self._suppress(boxes, scores, classes, heads.nms_thresh, most)
        rows = torch.cat([boxes, scores[:, None], classes[:, None].to(boxes)], dim=1)
        return (rows[kept] * is_real[:, None])[None]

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
        scores = logits.flatten()[chosen].sigmoid() * _has_sides(boxes, rpn.min_size)
        kept, is_real = self._suppress(boxes, scores, torch.cat(of_level), rpn.nms_thresh, rpn.post_nms_top_n())
        return boxes[kept], is_real

    def _suppress(self, boxes: Tensor, scores: Tensor, groups: Tensor, iou: float, count: int) -> tuple[Tensor, Tensor]:
        """The places of `count` boxes after suppression within each group, and which of them are more than filling."""
        apart = boxes + (groups * (max(self.size) + 1))[:, None]
        kept = torch.ops.torchvision.nms(apart, scores, iou)
        kept = torch.cat([kept, kept.new_full((count,), -1)]).index_select(0, torch.arange(count))
        return kept.clamp(min=0), (kept >= 0) & (scores[kept.clamp(min=0)] > 0)


def _has_sides(boxes: Tensor, least: float) -> Tensor:
    return (boxes[:, 2] - boxes[:, 0] >= least) & (boxes[:, 3] - boxes[:, 1] >= least)
