"""Find the convolutions that can take branches, and the batch norm that follows each."""

import copy
from collections import Counter
from collections.abc import Iterator

from torch import fx, nn

from .blocks import BranchBlock

Norm = nn.BatchNorm2d | nn.SyncBatchNorm
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def eligible_convs(model: nn.Module) -> dict[nn.Conv2d, Norm | None]:
    """Each eligible convolution, with the batch norm that alone reads its output, if one provably does."""
    expanded = {part for block in model.modules() if isinstance(block, BranchBlock) for part in block.modules()}
    holders = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    places = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    found: dict[nn.Conv2d, Norm | None] = {
        conv: None
        for conv in model.modules()
        if isinstance(conv, nn.Conv2d) and conv not in expanded and _is_plain(conv)
        if holders[id(conv.weight)] == 1  # branches would untie a weight that two layers share
    }
    seen: set[nn.Module] = set()
    for owner in model.modules():
        convs = [conv for conv in _members(owner) if isinstance(conv, nn.Conv2d) and conv in found]
        if set(convs) <= seen or (graph := _own_graph(owner)) is None:
            continue
        seen.update(convs)
        calls = {node: owner.get_submodule(node.target) for node in graph.nodes if node.op == "call_module"}
        counts = Counter(calls.values())
        for node, conv in calls.items():
            norm = _sole_reader(node, calls)
            if isinstance(conv, nn.Conv2d) and conv in found and isinstance(norm, Norm):
                used_once = all(counts[module] == places[module] == 1 for module in (conv, norm))
                found[conv] = norm if used_once and norm.affine and norm.track_running_stats else None
        for node in graph.nodes:
            if node.op == "get_attr":  # the owner reaches into the layer, which must then stay what it is
                found.pop(owner.get_submodule(node.target.rpartition(".")[0]), None)  # type: ignore[call-overload]
    return found


def _is_plain(conv: nn.Conv2d) -> bool:
    """Whether it has a centred kernel of at least 3x3, and computes just what `nn.Conv2d` does."""
    kind = type(conv)
    inherited = kind.forward is nn.Conv2d.forward and kind._conv_forward is nn.Conv2d._conv_forward
    hooked = conv._forward_hooks or conv._forward_pre_hooks or "forward" in vars(conv)
    stored = type(dict(conv.named_parameters(recurse=False)).get("weight")) is nn.Parameter
    return inherited and stored and not hooked and all(side > 1 and side % 2 for side in conv.kernel_size)


def _members(owner: nn.Module) -> Iterator[nn.Module]:
    for child in owner.children():
        yield from _members(child) if isinstance(child, _CONTAINERS) else [child]


class _OwnCode(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not isinstance(m, _CONTAINERS)


def _own_graph(owner: nn.Module) -> fx.Graph | None:
    """How a module calls its members, which takes no input to find. None if its code does not allow that."""
    stand_in = copy.copy(owner)  # tracing may leave attributes behind
    stand_in.training = False
    try:
        return _OwnCode().trace(stand_in)
    except Exception:
        return None


def _sole_reader(node: fx.Node, calls: dict[fx.Node, nn.Module]) -> nn.Module | None:
    while len(node.users) == 1:
        node = next(iter(node.users))
        if not isinstance(calls.get(node), nn.Identity):
            return calls.get(node)
    return None
