"""`fuse`: trace a model, merge its linear stretches, and check the result against the original."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from ..common import ReparamError, copy_of
from .affine import is_norm
from .assembly import assemble
from .collapsing import collapse, fold_into_readers
from .in_place import protect_inputs, remove_writes, restore_writes
from .matrix_folding import fold_before, fold_beside
from .modules import SizeSwitch
from .nodes import expect, facts
from .recognition import recognise
from .report import FusionReport, Left, Reasons
from .scale_folding import fold_scale
from .tracing import leaves, trace

# Later rules may tie the model to a size, so they get only what the earlier ones leave.
_RULES = (collapse, fold_into_readers, fold_scale, fold_beside, fold_before)


def fuse(model: nn.Module, example_input: Tensor | Sequence[Tensor]) -> nn.Module:
    """A new module that computes what `model` does in eval mode, with its linear stretches merged.

    `example_input` is one input, or a tuple of positional inputs. The model itself is not changed.
    Raises `ReparamError` if the model cannot be traced.
    """
    return fuse_with_report(model, example_input)[0]


def fuse_with_report(model: nn.Module, example_input: Tensor | Sequence[Tensor]) -> tuple[nn.Module, FusionReport]:
    """As `fuse`, with an account of what was merged, and what was left and why."""
    given = list(example_input) if isinstance(example_input, tuple | list) else [example_input]
    if not isinstance(model, nn.Module) or not given or not all(isinstance(x, Tensor) for x in given):
        raise ReparamError("fuse takes a torch.nn.Module and an example input: a tensor or a tuple of them.")
    with torch.inference_mode(False), torch.no_grad():
        inputs = [x for x in given if isinstance(x, Tensor)]
        fused, report, tolerance = _fuse(model, inputs)
        if report.relative_error <= tolerance or _only_rounding(model, inputs, report.relative_error):
            return fused, report
    raise ReparamError(
        f"The fused model differs from the original (relative error {report.relative_error:.1e}). The model "
        "probably does something that tracing cannot see: TorchScript, random numbers in eval mode, or "
        "state that changes between calls. Fuse its other parts one by one."
    )


def _fuse(model: nn.Module, inputs: list[Tensor]) -> tuple[nn.Module, FusionReport, float]:
    """The fused model, its report, and the error that rounding alone explains."""
    reference = copy_of(model).eval()
    probes = [inputs, [_perturbed(x) for x in inputs]]
    try:
        expected = [_outputs(reference, probe) for probe in probes]
    except Exception as error:
        shapes = ", ".join(f"{tuple(x.shape)} {x.dtype}" for x in inputs)
        raise ReparamError(f"The model fails on the example input ({shapes}): {error}") from error

    with torch.random.fork_rng(devices=[]):
        graph = trace(copy_of(model).eval(), inputs)
    left = _merge(graph)
    conditions = tuple(dict.fromkeys(facts(node).names[0] for node in graph.nodes if node.target is expect))
    if conditions:
        protect_inputs(graph)
    module, merges = assemble(graph)
    fused = SizeSwitch(module, reference).eval() if conditions else module

    try:
        pairs = [zip(_outputs(fused, x), want, strict=True) for x, want in zip(probes, expected, strict=True)]
        worst = max((_relative_error(*pair) for probe in pairs for pair in probe), default=0.0)
    except Exception as error:
        raise ReparamError(f"Cannot trace the model: its graph fails to run: {error}") from error
    eps = max((torch.finfo(y.dtype).eps for y in expected[0] if y.is_floating_point()), default=0.0)
    return fused, FusionReport(merges, left, conditions, worst), math.sqrt(eps)


def _merge(graph: Graph) -> tuple[Left, ...]:
    """Merge until nothing more can be. Returns what was left."""
    remove_writes(graph)
    not_affine = Reasons()
    recognise(graph, not_affine)
    while True:
        reasons = Reasons()  # only those of the last round describe the final graph
        if not any(_apply_everywhere(rule, graph, reasons) for rule in _RULES):
            break
    for node in graph.nodes:
        if is_norm(facts(node).step) and not reasons.mentions(node):
            reasons.note([node], "no convolution or linear layer next to it can take it in")
    restore_writes(graph)
    return not_affine.entries() + reasons.entries()


def _apply_everywhere(rule: Callable[[Node, Reasons], bool], graph: Graph, reasons: Reasons) -> int:
    """Returns the number of merges."""
    return sum(rule(node, reasons) for node in graph.nodes)


def _only_rounding(model: nn.Module, inputs: list[Tensor], error: float) -> bool:
    """Whether a mismatch vanishes in float64, as it does in a model that amplifies rounding errors."""
    if not math.isfinite(error):
        return False
    precise = [x.cpu().double() if x.is_floating_point() else x.cpu() for x in inputs]
    try:
        _, report, tolerance = _fuse(copy_of(model).cpu().double(), precise)
    except ReparamError:
        return False
    return report.relative_error <= tolerance


def _perturbed(x: Tensor) -> Tensor:
    """Another input of the same kind. A second probe shows up values that were wrongly taken as constant."""
    if not x.is_floating_point():
        return x.flatten().roll(1).reshape(x.shape)
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(x)
    return torch.lerp(x, noise, 0.5)


def _outputs(model: nn.Module, inputs: list[Tensor]) -> list[Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(len(inputs))
        output = model(*(x.clone() for x in inputs))
    return [leaf for leaf in leaves(output) if isinstance(leaf, Tensor)]


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    wide = torch.promote_types(expected.dtype, torch.float64)
    finite = expected.isfinite().cpu()
    actual, expected = actual.cpu().to(wide)[finite], expected.cpu().to(wide)[finite]
    if not expected.numel():
        return 0.0
    gap = (actual - expected).abs().nan_to_num(math.inf, math.inf).max().item()
    return gap / (expected.abs().max().item() or 1.0)
