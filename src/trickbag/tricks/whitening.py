"""A first layer that whitens patches, set from the data and not learnt."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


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
