import torch
from torch import Tensor

_MIN_MULTIPLY_ADDS = 1_000_000


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, without gradients. On AMD's CPUs, oneDNN is two to four times as fast as PyTorch's own."""
    is_large = left.numel() * right.shape[1] >= _MIN_MULTIPLY_ADDS
    if is_large and left.is_cpu and left.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(left.detach(), right.detach().T, None, "none", [], "")
    return left @ right
