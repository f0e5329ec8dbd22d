"""A fully convolutional network on any backbone."""

from torch import Tensor, nn

from ..dense.fpn import FPN


class FCN(nn.Module):
    """Logits at the FPN's one stride. The earlier stages' maps give it the edges that the last one lacks."""

    def __init__(self, fpn: FPN, class_count: int) -> None:
        super().__init__()
        self.backbone = fpn
        self.classifier = nn.Conv2d(fpn.out_channels, class_count, 1)

    def get_classifier(self) -> nn.Module:
        return self.classifier

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.backbone(images)[0])
