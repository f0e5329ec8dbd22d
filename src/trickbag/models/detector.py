"""torchvision's Faster R-CNN on any backbone, for batches that are already resized and normalised."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.image_list import ImageList

from .backbone import Pyramid
from .roi_pool import RoiPool

_ROI_SIDE = 7
_HIDDEN_A_CHANNEL = 4
_LEAST_SCORE = 0.01


class Detector(FasterRCNN):
    def __init__(
        self,
        pyramid: Pyramid,
        class_count: int,
        anchor_sizes: Sequence[Sequence[float]],
        anchor_ratios: Sequence[float],
        proposals: int,
        most_boxes: int,
    ) -> None:
        """`anchor_sizes` are given for each level, and `proposals` are the boxes sampled from an image."""
        width, strides = pyramid.out_channels, pyramid.strides
        hidden = _HIDDEN_A_CHANNEL * width
        head = nn.Sequential(
            nn.Flatten(),
            *(nn.Linear(width * _ROI_SIDE**2, hidden), nn.LayerNorm(hidden), nn.ReLU(inplace=True)),
            *(nn.Linear(hidden, hidden), nn.ReLU(inplace=True)),
        )
        predictor = FastRCNNPredictor(hidden, class_count + 1)
        nn.init.normal_(predictor.cls_score.weight, std=0.01)
        nn.init.normal_(predictor.bbox_pred.weight, std=0.001)
        nn.init.zeros_(predictor.bbox_pred.bias)
        super().__init__(
            pyramid,
            rpn_anchor_generator=AnchorGenerator(tuple(anchor_sizes), (tuple(anchor_ratios),) * len(strides)),
            rpn_pre_nms_top_n_train=4 * proposals,
            rpn_post_nms_top_n_train=3 * proposals,
            rpn_pre_nms_top_n_test=3 * max(proposals, most_boxes),
            rpn_post_nms_top_n_test=2 * max(proposals, most_boxes),
            box_head=head,
            box_predictor=predictor,
            box_batch_size_per_image=proposals,
            box_positive_fraction=0.5,
            box_score_thresh=_LEAST_SCORE,
            box_detections_per_img=most_boxes,
        )
        del self.transform
        self.roi_heads.box_roi_pool = RoiPool(strides, _ROI_SIDE)
        self.multiple, self.most_boxes = strides[-1], most_boxes

    def get_classifier(self) -> nn.Module:
        return self.roi_heads.box_predictor.cls_score

    def forward(self, images: Tensor, targets: list[dict[str, Tensor]] | None = None) -> Any:
        """In training, the losses. Else (N, most_boxes, 6): left, top, right, bottom, score and class, best first.

        Targets are torchvision's: the classes count from 1. Rows that hold no box are zeros.
        """
        batch, features = self.features(images)
        # bfloat16 cannot tell pixel 257 from 256.
        with torch.autocast(images.device.type, enabled=False):
            proposals, proposal_losses = self.rpn(batch, features, targets)
            found, box_losses = self.roi_heads(features, proposals, batch.image_sizes, targets)
        if self.training:
            return proposal_losses | box_losses
        rows = (torch.column_stack([each["boxes"], each["scores"], each["labels"] - 1]) for each in found)
        return torch.stack([F.pad(each, (0, 0, 0, self.most_boxes - len(each))) for each in rows])

    def features(self, images: Tensor) -> tuple[ImageList, dict[str, Tensor]]:
        height, width = images.shape[2:]
        if height % self.multiple or width % self.multiple:  # Anchors lie a whole number of pixels apart.
            images = F.pad(images, (0, -width % self.multiple, 0, -height % self.multiple))
        levels = {str(level): maps.float() for level, maps in enumerate(self.backbone(images))}
        return ImageList(images, [(height, width)] * len(images)), levels
