"""Initial weights: Xavier, He, zero gamma and a whitening first layer."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def xavier_init(model: nn.Module) -> None:
    """Weights from U(-a, a) with a = sqrt(6 / (fan_in + fan_out)), and biases of zero."""
    _initialize(model, nn.init.xavier_uniform_, (nn.Conv2d, nn.Linear))


def he_init(model: nn.Module) -> None:
    """Conv weights from N(0, 2 / fan_out), and conv biases of zero."""
    _initialize(model, lambda weight: nn.init.kaiming_normal_(weight, mode="fan_out"), (nn.Conv2d,))


def _initialize(
    model: nn.Module, fill: Callable[[Tensor], Tensor], kinds: tuple[type[nn.Conv2d | nn.Linear], ...]
) -> None:
    for module in model.modules():
        if isinstance(module, kinds):
            fill(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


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


@torch.no_grad()
def whiten(conv: nn.Conv2d, images: Tensor, eps: float = 5e-4) -> None:
    """Set the filters to the leading principal components of the normalised images' patches, and freeze them.

    Each is scaled to unit variance and used with both signs, so that a ReLU after it loses nothing.
    """
    size = conv.weight.shape[2:]
    patches = F.unfold(images.cpu().float(), size, stride=size).mT.flatten(0, 1).double()
    variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
    filters = (directions / (variances + eps).sqrt()).T.flip(0)[: conv.out_channels // 2]
    both_signs = torch.cat([filters, -filters]).view(-1, *conv.weight.shape[1:])
    conv.weight[: len(both_signs)] = both_signs.to(conv.weight.dtype)
    conv.weight.requires_grad_(False)
