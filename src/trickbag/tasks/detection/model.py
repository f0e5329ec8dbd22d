"""torchvision's Faster R-CNN on any backbone, for batches that are already resized and normalised."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_iou, clip_boxes_to_image, nms

from ..dense.fpn import FPN
from .matching import PAIRS_AT_ONCE, assign_to_anchors, assign_to_proposals
from .roi_align import RoIAlign

_ROI_SIDE = 7
_HIDDEN_PER_CHANNEL = 4
_MAX_BOXES_TO_VOTE = 2000  # Voting compares all pairs.
_MIN_SCORE = 0.01
_CANDIDATES_PER_BOX = 10
_MIN_SIDE = 1e-3  # torchvision's


class _BoxHead(nn.Module):
    """A convolution first, which learns where edges lie in fewer steps than linear layers alone."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.local = nn.Sequential(nn.Conv2d(width, width, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU())
        inputs = width * (_ROI_SIDE - 2) ** 2
        self.whole = nn.Sequential(nn.Linear(inputs, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU())

    def forward(self, pooled: Tensor) -> Tensor:
        return self.whole(self.local(pooled).permute(0, 2, 3, 1).flatten(1))


class Detector(FasterRCNN):
    def __init__(
        self,
        fpn: FPN,
        class_count: int,
        anchor_sizes: Sequence[Sequence[float]],
        anchor_ratios: Sequence[float],
        proposals: int,
        most_boxes: int,
    ) -> None:
        """`anchor_sizes` are given for each level, and `proposals` are the boxes sampled from an image."""
        width, strides = fpn.out_channels, fpn.strides
        hidden = _HIDDEN_PER_CHANNEL * width
        predictor = FastRCNNPredictor(hidden, class_count + 1)
        nn.init.normal_(predictor.cls_score.weight, std=0.01)
        nn.init.normal_(predictor.bbox_pred.weight, std=0.001)
        nn.init.zeros_(predictor.bbox_pred.bias)
        super().__init__(
            fpn,
            rpn_anchor_generator=AnchorGenerator(tuple(anchor_sizes), (tuple(anchor_ratios),) * len(strides)),
            rpn_pre_nms_top_n_train=4 * proposals,
            rpn_post_nms_top_n_train=3 * proposals,
            rpn_pre_nms_top_n_test=3 * max(proposals, most_boxes),
            rpn_post_nms_top_n_test=2 * max(proposals, most_boxes),
            box_head=_BoxHead(width, hidden),
            box_predictor=predictor,
            box_batch_size_per_image=proposals,
            box_positive_fraction=0.5,
            box_score_thresh=_MIN_SCORE,
        )
        del self.transform
        self.roi_heads.box_roi_pool = RoIAlign(strides, _ROI_SIDE)
        self.rpn.assign_targets_to_anchors = partial(assign_to_anchors, self.rpn.proposal_matcher)
        self.roi_heads.assign_targets_to_proposals = partial(assign_to_proposals, self.roi_heads.proposal_matcher)
        self.multiple, self.most_boxes = strides[-1], most_boxes

    def get_classifier(self) -> list[nn.Module]:
        """The layers that give scores and boxes."""
        return [*self.roi_heads.box_predictor.children(), self.rpn.head.cls_logits, self.rpn.head.bbox_pred]

    def forward(self, images: Tensor, targets: list[dict[str, Tensor]] | None = None) -> Any:
        """In training, the losses. Else (N, most_boxes, 6): left, top, right, bottom, score and class, best first.

        Targets are torchvision's: the classes count from 1. Rows that hold no box are zeros.
        """
        batch, features = self.features(images)
        # bfloat16 cannot tell pixel 257 from 256.
        with torch.autocast(images.device.type, enabled=False):
            proposals, losses = self.rpn(batch, features, targets)
            if self.training:
                return losses | self.roi_heads(features, proposals, batch.image_sizes, targets)[1]
            boxes, scores = (each.split(list(map(len, proposals))) for each in self.examine(features, proposals))
            return torch.stack(list(map(self.select, boxes, scores, batch.image_sizes)))

    def examine(self, features: dict[str, Tensor], proposals: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Each proposal's box and score for each class."""
        heads = self.roi_heads
        logits, deltas = heads.box_predictor(heads.box_head(heads.box_roi_pool(features, proposals)))
        boxes = heads.box_coder.decode_single(deltas, torch.cat(proposals))
        return boxes[:, 4:].unflatten(1, (-1, 4)), logits.softmax(1)[:, 1:]

    def select(self, boxes: Tensor, scores: Tensor, size: tuple[int, int]) -> Tensor:
        """One image's rows. Box voting: each box that NMS keeps moves to the score-weighted mean of its overlaps."""
        class_count, heads = scores.shape[1], self.roi_heads
        boxes, scores = F.pad(boxes.flatten(0, 1), (0, 0, 0, 1)), F.pad(scores.flatten(), (0, 1))  # Never empty.
        scores, best = scores.topk(min(len(scores), _CANDIDATES_PER_BOX * self.most_boxes))
        boxes, classes = clip_boxes_to_image(boxes[best], size), best % class_count
        scores = scores * (scores > heads.score_thresh)
        kept, is_real = fixed_size_nms(boxes, scores, classes, heads.nms_thresh, self.most_boxes)

        def vote(some: Tensor) -> Tensor:
            votes = ((box_iou(boxes[some], boxes) > heads.nms_thresh) & (classes[some, None] == classes)) * scores
            return votes @ boxes / votes.sum(1, keepdim=True).clamp(min=heads.score_thresh)

        parts = kept.split(max(1, PAIRS_AT_ONCE // len(boxes)))
        voted = torch.cat(list(map(vote, parts))) if self.most_boxes <= _MAX_BOXES_TO_VOTE else boxes[kept]
        rows = torch.cat([voted, scores[kept, None], classes[kept, None].to(boxes)], dim=1) * is_real[:, None]
        # Voting can pull two boxes onto one object, so they pass through NMS once more.
        kept, is_real = fixed_size_nms(rows[:, :4], rows[:, 4], rows[:, 5], heads.nms_thresh, self.most_boxes)
        return rows[kept] * is_real[:, None]

    def pooled_example(self) -> Tensor:
        return next(self.parameters()).new_zeros(2, self.backbone.out_channels, _ROI_SIDE, _ROI_SIDE)

    def features(self, images: Tensor) -> tuple[ImageList, dict[str, Tensor]]:
        height, width = images.shape[2:]
        if height % self.multiple or width % self.multiple:  # Anchors lie a whole number of pixels apart.
            images = F.pad(images, (0, -width % self.multiple, 0, -height % self.multiple))
        levels = {str(level): maps.float() for level, maps in enumerate(self.backbone(images))}
        return ImageList(images, [(height, width)] * len(images)), levels


def fixed_size_nms(boxes: Tensor, scores: Tensor, groups: Tensor, iou: float, count: int) -> tuple[Tensor, Tensor]:
    """The places of exactly `count` boxes after NMS within each group, and which of them are not padding."""
    scores = scores * ((boxes[:, 2:] - boxes[:, :2]).amin(1) >= _MIN_SIDE)
    apart = boxes + (groups * (boxes.max() + 1))[:, None]  # So that boxes of two groups never overlap.
    kept = nms(apart, scores, iou)
    # An exported graph cannot slice by a length that depends on the data.
    kept = torch.cat([kept, kept.new_full((count,), -1)]).index_select(0, torch.arange(count, device=kept.device))
    return kept.clamp(min=0), (kept >= 0) & (scores[kept.clamp(min=0)] > 0)
