"""Knowledge distillation."""

from torch import Tensor
from torch.nn import functional as F


def distillation_loss(logits: Tensor, teacher_logits: Tensor, targets: Tensor, temperature: float = 20.0) -> Tensor:
    """CE(targets, student) + T^2 * KL(teacher at T, student at T). Targets are indices or probabilities.

    Bag of Tricks writes the second term as a cross-entropy. KL has the same gradient, without a constant
    of T^2 times the teacher's entropy that would hide the loss's movement.
    """
    student = F.log_softmax(logits / temperature, dim=1)
    teacher = F.log_softmax(teacher_logits.detach() / temperature, dim=1)
    soft = F.kl_div(student, teacher, reduction="batchmean", log_target=True)
    return F.cross_entropy(logits, targets) + temperature**2 * soft
