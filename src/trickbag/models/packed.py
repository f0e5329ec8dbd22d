"""Linear layers whose weights stay fixed, on a CPU: packed once for oneDNN, in float32, bfloat16 or int8.

PyTorch's own linear layer packs its weight anew for every batch. These operators are private to PyTorch.
"""

from functools import cache
from typing import Any

import torch
from timm.layers import GELU, Mlp
from torch import Tensor, nn
from torch.nn import functional as F

from ..tricks.overriding import Forward

_MIN_ROWS = 200  # On fewer, packing costs more than it saves.


@cache
def has_int8() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()


def packed_forward(layer: Any, int8: bool = False) -> Forward | None:
    """For a linear layer, or for a pair with a GELU between them, which then needs no pass of its own."""
    if not torch.backends.mkldnn.is_available():
        return None
    if type(layer) is nn.Linear:
        packed = PackedLinear(layer, int8)
        return lambda _, x: packed(x)
    is_plain = type(layer) is Mlp and type(layer.fc1) is nn.Linear and isinstance(layer.norm, nn.Identity)
    if is_plain and isinstance(layer.act, nn.GELU | GELU) and getattr(layer.act, "approximate", "none") == "none":
        first = PackedLinear(layer.fc1, int8, gelu=True)
        return lambda mlp, x: Mlp.forward(mlp, x) if mlp.training else mlp.fc2(first(x))
    return None


class PackedLinear:
    """The first batch decides the form, so it must not be shared between threads before then."""

    def __init__(self, layer: nn.Linear, int8: bool, gelu: bool = False) -> None:
        self.layer, self.int8, self.gelu = layer, int8, gelu
        self.activation: tuple[Any, ...] = ("gelu", [], "none") if gelu else ("none", [], "")
        self.forms: dict[torch.dtype, Any] = {}

    def __call__(self, x: Tensor) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        is_usable = x.is_cpu and not torch.is_grad_enabled() and _has_kernel(dtype)
        if is_usable and dtype not in self.forms:
            self.forms[dtype] = self._pack(x, dtype) if x[..., 0].numel() >= _MIN_ROWS else None
        if is_usable and self.forms[dtype]:
            return self.forms[dtype](x)
        output = nn.Linear.forward(self.layer, x)
        return F.gelu(output) if self.gelu else output

    def _pack(self, x: Tensor, dtype: torch.dtype) -> Any:
        weight = self.layer.weight
        # Beside bfloat16, rounding the input repays only where the output is wider.
        if self.int8 and has_int8() and (dtype == torch.float32 or weight.shape[0] > weight.shape[1]):
            return self._quantize(x.flatten(0, -2).float(), dtype)
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), x[..., 0].numel())
        bias = None if self.layer.bias is None else self.layer.bias.to(dtype)
        return lambda x: torch.ops.mkldnn._linear_pointwise(x.to(dtype), packed, bias, *self.activation)

    def _quantize(self, rows: Tensor, dtype: torch.dtype) -> Any:
        """SmoothQuant: a few input channels are far larger than the rest, and the weights take half of that on."""
        weight = self.layer.weight
        lowest, highest = rows.aminmax(dim=0)
        middle, reach = (lowest + highest) / 2, (highest - lowest) / 2
        # The floor is for channels that the first images happen to leave unused.
        smoothing = (reach.clamp(min=reach.mean() / 4 + 1e-6) / weight.abs().amax(0).clamp(min=1e-6)).sqrt()
        # Without VNNI, the sum of two 8-bit products overflows.
        steps = (weight * smoothing).abs().amax(1).clamp(min=1e-12) / (127 if torch.cpu._is_vnni_supported() else 63)
        packed = torch.ops.onednn.qlinear_prepack((weight * smoothing / steps[:, None]).round().to(torch.int8), None)
        bias = (weight * middle).sum(1) + (0 if self.layer.bias is None else self.layer.bias)
        factor, offset, zeros = 1 / smoothing, -middle / smoothing, torch.zeros(len(weight), dtype=torch.long)

        def forward(x: Tensor) -> Tensor:
            x = x.to(torch.float32, copy=True).mul_(factor).add_(offset)
            step = max(-x.amin().item(), x.amax().item(), 1e-12) / 127
            levels = x.mul_(1 / step).add_(128.5).to(torch.uint8)
            return torch.ops.onednn.qlinear_pointwise(
                levels, step, 128, packed, steps, zeros, bias, 1.0, 0, dtype, *self.activation
            )

        return forward


@cache
def _has_kernel(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
