"""A fully convolutional network on any backbone."""

from torch import Tensor, nn

from .fpn import FPN


class FCN(nn.Module):
    """Logits at the pyramid's one stride. The earlier stages' maps give it the edges that the last one lacks."""

    def __init__(self, pyramid: FPN, class_count: int) -> None:
        super().__init__()
        self.backbone = pyramid
        self.classifier = nn.Conv2d(pyramid.out_channels, class_count, 1)

    def get_classifier(self) -> nn.Module:
        return self.classifier

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.backbone(images)[0])
