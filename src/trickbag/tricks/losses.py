"""What the loss aims at: smoothed labels, a teacher, and balanced classes."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


def smooth_labels(labels: Tensor, num_classes: int, eps: float = 0.1) -> Tensor:
    """Targets of 1 - eps on the true class and eps / (K - 1) on each other one, for `F.cross_entropy`."""
    targets = torch.full((len(labels), num_classes), eps / (num_classes - 1), device=labels.device)
    return targets.scatter_(1, labels[:, None], 1 - eps)


def distillation_loss(logits: Tensor, teacher_logits: Tensor, targets: Tensor, temperature: float = 20.0) -> Tensor:
    """CE(targets, student) + T^2 * KL(teacher at T, student at T). Targets are indices or probabilities.

    Bag of Tricks writes the second term as a cross-entropy. KL has the same gradient, without a constant
    of T^2 times the teacher's entropy that would hide the loss's movement.
    """
    student = F.log_softmax(logits / temperature, dim=1)
    teacher = F.log_softmax(teacher_logits.detach() / temperature, dim=1)
    soft = F.kl_div(student, teacher, reduction="batchmean", log_target=True)
    return F.cross_entropy(logits, targets) + temperature**2 * soft


def balanced_weights(labels: np.ndarray, strength: float = 1.0) -> np.ndarray:
    """How often to draw each image in an epoch: its class's size to the power -strength, with mean 1.

    0 keeps the data's proportions; 1 gives every class the same share.
    """
    weights = np.bincount(labels)[labels].astype(float) ** -strength
    return weights / weights.mean()
