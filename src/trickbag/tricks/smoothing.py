"""Label smoothing in the form of Bag of Tricks."""

import torch
from torch import Tensor


def smooth_labels(labels: Tensor, num_classes: int, eps: float = 0.1) -> Tensor:
    """Targets of 1 - eps on the true class and eps / (K - 1) on each other one, for `F.cross_entropy`."""
    targets = torch.full((len(labels), num_classes), eps / (num_classes - 1), device=labels.device)
    return targets.scatter_(1, labels[:, None], 1 - eps)
