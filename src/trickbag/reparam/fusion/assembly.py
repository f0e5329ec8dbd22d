"""Turn the merged graph into an ordinary module with real layers."""

import keyword
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.nn import functional

from .affine import Conv, Scale, swap_channels
from .modules import ChannelScale, SizeCheck
from .nodes import Facts, erase_unused, expect, facts, is_constant, op_name, operand
from .recognition import norm_arguments
from .report import Merge

_EXACT_EPS = 2**-10  # 1 - eps is exact even in float16


def assemble(graph: Graph) -> tuple[GraphModule, tuple[Merge, ...]]:
    """The graph as a module in eval mode, and what each of its merged layers stands for."""
    parts: dict[str, Any] = {"size_check": SizeCheck()}
    unmerged: dict[str, str] = {}  # a layer that was called twice stays one layer
    merges = []
    for node in list(graph.nodes):
        known = facts(node)
        if node.target is expect:
            node.op, node.target = "call_module", "size_check"
        if not _becomes_module(node):
            continue
        call = repr((node.target, len(known.shape), node.args[1:], node.kwargs))
        name = None if known.is_merged else unmerged.get(call)
        if name is None:
            name = unmerged[call] = _free_name(known.names[0] if known.names else "scale", parts)
            parts[name] = _module(node)
        if known.is_merged:
            merges.append(Merge(name, known.names))
        source = operand(node)
        if isinstance(known.step, Conv) and not known.step.pads_evenly:
            with graph.inserting_before(node):
                source = graph.call_function(functional.pad, (source, known.step.padding, known.step.pad_mode))
        node.op, node.target, node.args, node.kwargs = "call_module", name, (source,), {}
    erase_unused(graph.nodes)
    for node in graph.nodes:
        if is_constant(node):
            parts[str(node.target)] = facts(node).constant
        node.meta.clear()  # it holds on to the original's weights
    return GraphModule(parts, graph, "Fused").eval(), tuple(merges)


def _becomes_module(node: Node) -> bool:
    known = facts(node)
    if isinstance(known.step, Conv):
        return known.step.is_layer and (known.is_merged or known.in_layer)
    return known.step is not None and (known.is_merged or known.step.is_norm)


def _free_name(path: str, taken: dict[str, Any]) -> str:
    stem = re.sub(r"\W", "_", path).strip("_")
    if not stem.isidentifier() or keyword.iskeyword(stem) or stem.startswith("constant"):
        stem = f"layer_{stem}"
    name, count = stem, 1
    while name in taken or name == "meta" or hasattr(GraphModule, name):
        name, count = f"{stem}_{count}", count + 1
    return name


def _parameter(value: Tensor, like: Facts) -> nn.Parameter:
    return nn.Parameter(value.to(like.device, like.dtype, copy=True, memory_format=torch.contiguous_format))


def _module(node: Node) -> nn.Module:
    known = facts(node)
    if isinstance(known.step, Conv):
        return _layer(known.step, known)
    assert isinstance(known.step, Scale)
    return _norm(node, known.step) if known.step.is_norm else _channel_scale(known.step, known)


def _layer(conv: Conv, known: Facts) -> nn.Module:
    weight, bias = conv.weights()
    layer: nn.Module
    if not conv.windows:
        layer = nn.Linear(conv.in_channels, conv.out_channels, bias=False, device="meta")
    else:
        options: dict[str, Any]
        if conv.is_transposed:
            kind, options = "ConvTranspose", {"output_padding": conv.output_padding}
            weight = swap_channels(weight, conv.groups)
        else:
            kind, options = "Conv", {"padding_mode": conv.padding_mode if conv.pads_evenly else "zeros"}
        layer = getattr(nn, f"{kind}{len(conv.windows)}d")(
            conv.in_channels,
            conv.out_channels,
            conv.kernel_size,
            stride=tuple(window.stride for window in conv.windows),
            padding=tuple(window.before if conv.pads_evenly else 0 for window in conv.windows),
            dilation=tuple(window.dilation for window in conv.windows),
            groups=conv.groups,
            bias=False,
            device="meta",
            **options,
        )
    layer.weight = _parameter(weight, known)
    if bias is not None:
        layer.bias = _parameter(bias, known)
    return layer


def _channel_scale(scale: Scale, known: Facts) -> nn.Module:
    shape = () if scale.axis is None else (-1, *[1] * (-scale.axis - 1))
    shift = None if scale.shift is None else _parameter(scale.shift.reshape(shape), known)
    return ChannelScale(_parameter(scale.factor.reshape(shape), known), shift)


def _norm(node: Node, scale: Scale) -> nn.Module:
    """A batch norm that could not be folded stays a batch norm."""
    known, factor = facts(node), scale.factor
    if len(known.shape) > 5:
        return _channel_scale(scale, known)
    values: dict[str, Any] = {
        "running_mean": torch.zeros_like(factor),
        "running_var": torch.full_like(factor, 1 - _EXACT_EPS),
        "weight": factor,
        "bias": scale.shift,
        "eps": _EXACT_EPS,
    }
    if op_name(node) == "batch_norm" and node.target is not torch.batch_norm:
        values = norm_arguments(node)  # untouched, so it keeps its own statistics
    kind = getattr(nn, f"BatchNorm{max(len(known.shape) - 2, 1)}d")
    affine = values["weight"] is not None or values["bias"] is not None
    norm = kind(len(factor), values["eps"], affine=affine, device=known.device, dtype=known.dtype)
    for name in ("running_mean", "running_var", "weight", "bias"):
        if values[name] is not None:
            getattr(norm, name).copy_(values[name])
    return norm
