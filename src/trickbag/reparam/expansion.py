"""`expand`: give a network's convolutions training-time branches."""

from typing import Any

import torch
from torch import Tensor, nn

from .blocks import ACNetBlock, Branch, BranchBlock, QARepVGGBlock, RepVGGBlock
from .common import ReparamError, copy_of
from .eligibility import Norm, eligible_convs

_BLOCKS: dict[str, type[BranchBlock]] = {"acnet": ACNetBlock, "repvgg": RepVGGBlock, "qarepvgg": QARepVGGBlock}
STYLES = tuple(_BLOCKS)

# The share of its taps that a side branch starts with. Above zero so that its kernel gets gradients, and
# small because its batch statistics are not known yet.
_SIDE_SHARE = 2**-10


def expand(model: nn.Module, style: str, fresh: bool = False) -> nn.Module:
    """A copy of `model` in which each eligible convolution is a block of `style`.

    The copy computes the same function in eval mode, and nearly the same in train mode. With `fresh`, the
    branches start at full strength instead, for training from scratch. The structure is the same either way.
    """
    if not isinstance(model, nn.Module):
        raise ReparamError(f"expand takes a torch.nn.Module, such as a run's `model`, not {type(model).__name__}.")
    if style not in _BLOCKS:
        raise ReparamError(f"Unknown style {style!r}. Choose from {', '.join(STYLES)}.")
    expanded = copy_of(model)
    blocks: dict[nn.Module, nn.Module] = {}
    for conv, norm in eligible_convs(expanded).items():
        block = blocks[conv] = _block_for(conv, norm, _BLOCKS[style])
        if not fresh:
            with torch.no_grad():
                _preserve_function(block, norm)
    if not blocks:
        raise ReparamError(
            f"{type(model).__name__} has no convolution that can take {style} branches: that needs a plain "
            "nn.Conv2d with an odd kernel of at least 3x3, not expanded already."
        )
    for path, module in list(expanded.named_modules(remove_duplicate=False)):
        if module in blocks and path:
            expanded.set_submodule(path, blocks[module])
    return blocks.get(expanded, expanded)


def _block_for(conv: nn.Conv2d, norm: Norm | None, kind: type[BranchBlock]) -> BranchBlock:
    """Without a batch norm after it, the main branch gets none: that would rescale it in train mode."""
    options: dict[str, Any] = {
        name: getattr(conv, name) for name in ("kernel_size", "stride", "dilation", "groups", "padding_mode")
    }
    options["padding"] = {"same": None, "valid": 0}[conv.padding] if isinstance(conv.padding, str) else conv.padding
    if kind is QARepVGGBlock:
        options["outer_norm"] = False  # the network's own batch norm plays that part
    with torch.device("meta" if conv.weight.is_meta else "cpu"):
        block = kind(conv.in_channels, conv.out_channels, main_norm=norm is not None, **options)
    block.to(conv.weight.device, conv.weight.dtype).train(conv.training)
    block.main.conv = conv
    for own in block.modules():
        if isinstance(own, nn.BatchNorm2d) and norm is not None:
            own.eps, own.momentum = norm.eps, norm.momentum
    return block


def _preserve_function(block: BranchBlock, norm: Norm | None) -> None:
    kernel = block.main.conv.weight
    if norm is None:
        variance = kernel.square().sum((1, 2, 3))  # what inputs of unit variance would give
    else:
        assert block.main.bn is not None
        variance = _hand_over_statistics(norm, block.main.bn)
    for side in block.children():
        if isinstance(side, nn.BatchNorm2d):
            side.weight.zero_()
        elif isinstance(side, Branch) and side is not block.main:
            _start_side(side, block, variance)


def _hand_over_statistics(outer: Norm, inner: nn.BatchNorm2d) -> Tensor:
    """Let `inner` normalise the convolution's output, and `outer` expect that. Returns its variance."""
    inner.load_state_dict({k: v for k, v in outer.state_dict().items() if "running" in k}, strict=False)
    assert outer.running_mean is not None
    assert outer.running_var is not None
    variance = outer.running_var.clone()
    outer.running_mean.zero_()
    outer.running_var.div_(variance + outer.eps)  # 1, except in channels so quiet that eps matters
    outer.weight.mul_((outer.running_var + outer.eps).sqrt())
    return variance


def _start_side(side: Branch, block: BranchBlock, variance: Tensor) -> None:
    weight = side.conv.weight
    if side.bn is None:
        weight.zero_()
        if block.keeps_shape:  # cancel the bare identity branch
            channels = torch.arange(len(weight), device=weight.device)
            weight[channels, channels % weight.shape[1]] = -1
        return
    axes = zip(block.kernel_size, side.conv.kernel_size, strict=True)
    rows, columns = (slice((whole - own) // 2, (whole + own) // 2) for whole, own in axes)
    shared = block.main.conv.weight[:, :, rows, columns]
    weight.copy_(shared)
    shared.mul_(1 - _SIDE_SHARE)
    assert side.bn.running_var is not None
    side.bn.running_var.copy_(variance)
    side.bn.weight.fill_(_SIDE_SHARE)
    if block.main.bn is None:  # the main branch is not normalised, so neither may this one's share be
        side.bn.weight.mul_((variance + side.bn.eps).sqrt())
