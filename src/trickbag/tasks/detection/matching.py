"""torchvision's assignment of true boxes to anchors and proposals, in memory that does not grow with both at once."""

import torch
from torch import Tensor
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

PAIRS_AT_ONCE = 2**22  # Of boxes, in one matrix of overlaps.


def match(true: Tensor, boxes: Tensor, matcher: Matcher) -> Tensor:
    """What `matcher(box_iou(true, boxes))` gives."""
    best, places = boxes.new_full((len(boxes),), -1), boxes.new_zeros(len(boxes), dtype=torch.int64)
    is_nearest = torch.zeros_like(best, dtype=torch.bool)  # To one of the true boxes, of all these.
    step = max(1, PAIRS_AT_ONCE // max(1, len(boxes)))
    for start in range(0, len(true), step):
        overlaps = box_iou(true[start : start + step], boxes)
        found, among = overlaps.max(0)
        best, places = found.maximum(best), torch.where(found > best, among + start, places)
        if matcher.allow_low_quality_matches:
            is_nearest |= (overlaps == overlaps.amax(1, keepdim=True)).any(0)
    unmatched = torch.where(best < matcher.low_threshold, matcher.BELOW_LOW_THRESHOLD, matcher.BETWEEN_THRESHOLDS)
    return torch.where((best >= matcher.high_threshold) | is_nearest, places, unmatched)


def assign_to_anchors(
    matcher: Matcher, anchors: list[Tensor], targets: list[dict[str, Tensor]]
) -> tuple[list[Tensor], list[Tensor]]:
    """For each image, each anchor's label (1 for an object, 0 for none, -1 to skip) and its true box."""
    labels, boxes = [], []
    for candidates, target in zip(anchors, targets, strict=True):
        true = target["boxes"]
        places = match(true, candidates, matcher)
        labels.append(_labels(places, torch.ones_like(places), matcher).float())
        boxes.append(true[places.clamp(min=0)] if len(true) else torch.zeros_like(candidates))
    return labels, boxes


def assign_to_proposals(
    matcher: Matcher, proposals: list[Tensor], boxes: list[Tensor], classes: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """For each image, the place of each proposal's true box, and its class (0 for none, -1 to skip)."""
    matched, labels = [], []
    for candidates, true, own in zip(proposals, boxes, classes, strict=True):
        places = match(true, candidates, matcher)
        matched.append(places.clamp(min=0))
        labels.append(_labels(places, own[matched[-1]] if len(own) else places, matcher))
    return matched, labels


def _labels(places: Tensor, if_matched: Tensor, matcher: Matcher) -> Tensor:
    return if_matched.where(places >= 0, -(places == matcher.BETWEEN_THRESHOLDS).long())
