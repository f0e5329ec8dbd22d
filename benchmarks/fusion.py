"""Fuse timm networks and print layer counts, float64 error and timings as a Markdown table.

Usage: python benchmarks/fusion.py [NETWORK...]
"""

import statistics
import sys
import time

import timm
import torch
from torch import nn

from trickbag.reparam import fuse

NETWORKS = ("repvgg_a0", "mobileone_s0", "fastvit_t8", "repvit_m0_9", "repghostnet_050", "resnet50d")
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)


def count(model: nn.Module, kinds: tuple[type, ...]) -> int:
    return sum(isinstance(module, kinds) for module in model.modules())


def with_random_norms(name: str) -> nn.Module:
    """Fresh batch norms are the identity, which would hide errors."""
    model = timm.create_model(name).eval()
    for norm in (module for module in model.modules() if isinstance(module, NORMS)):
        for tensor in (norm.running_var, norm.weight):
            tensor.uniform_(0.5, 1.5)
        for tensor in (norm.running_mean, norm.bias):
            tensor.normal_(0, 0.2)
    return model


def median_milliseconds(models: list[nn.Module], image: torch.Tensor, rounds: int = 20) -> list[float]:
    """The models take turns, so that a busy machine slows them alike."""
    times: list[list[float]] = [[] for _ in models]
    for _ in range(rounds):
        for model, own in zip(models, times, strict=True):
            start = time.perf_counter()
            model(image)
            own.append(1000 * (time.perf_counter() - start))
    return [statistics.median(own) for own in times]


@torch.no_grad()
def row(name: str) -> str:
    torch.manual_seed(0)
    model, image = with_random_norms(name).double(), torch.randn(1, 3, 224, 224).double()
    start = time.perf_counter()
    fused = fuse(model, image)
    seconds = time.perf_counter() - start
    other = torch.randn(2, 3, 160, 192).double()
    expected = model(other)
    error = (fused(other) - expected).abs().max() / expected.abs().max()
    before, after = median_milliseconds([model.float(), fused.float()], image.float())
    counts = [f"{count(model, kinds)} -> {count(fused, kinds)}" for kinds in ((nn.Conv2d, nn.Linear), NORMS)]
    return f"| {name} | {' | '.join(counts)} | {error:.0e} | {seconds:.1f} | {before:.1f} -> {after:.1f} |"


if __name__ == "__main__":
    print("| network | conv + linear | batch norms | float64 error | seconds to fuse | ms per image |")
    print("|---|---|---|---|---|---|")
    for network in sys.argv[1:] or NETWORKS:
        print(row(network), flush=True)
