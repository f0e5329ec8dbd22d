"""Start every residual block as the identity."""

from torch import nn


def zero_gamma(model: nn.Module) -> int:
    """Zero the scale of the norm that ends each residual branch; return how many blocks changed.

    Knows torchvision's ResNet blocks, and any block with timm's `zero_init_last()` method.
    For fresh networks only: it would erase what trained branches have learnt.
    """
    from torchvision.models.resnet import BasicBlock, Bottleneck

    blocks = 0
    for module in model.modules():
        if callable(zero_init_last := getattr(module, "zero_init_last", None)):
            zero_init_last()
        elif isinstance(module, BasicBlock | Bottleneck):
            nn.init.zeros_((module.bn3 if isinstance(module, Bottleneck) else module.bn2).weight)
        else:
            continue
        blocks += 1
    return blocks
