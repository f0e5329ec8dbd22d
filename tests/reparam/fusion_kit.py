"""What the tests of fusion share."""

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from trickbag.reparam import fuse

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.Linear)


class Net(nn.Module):
    """A model made of a function `(self, x)` and named parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, x):
        return self.function(self, x)


class Calls(TorchFunctionMode):
    """Counts the layers and the batch norms that really run."""

    layers = norms = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.layers += func.__name__.startswith(("conv", "linear", "matmul"))
        self.norms += func.__name__ == "batch_norm"
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def randomised(model):
    """In float64 and eval mode, with random batch norms: fresh ones would hide errors."""
    model = model.double().eval()
    for norm in model.modules():
        if isinstance(norm, NORMS) and norm.track_running_stats:
            norm.running_mean.normal_(0, 0.3)
            norm.running_var.uniform_(0.5, 1.5)
            if norm.affine:
                norm.weight.uniform_(0.5, 1.5)
                norm.bias.normal_(0, 0.3)
    return model


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64)


def count(model):
    """Modules: (convolutions and linear layers, batch norms)."""
    return tuple(sum(isinstance(m, kinds) for m in model.modules()) for kinds in (LAYERS, NORMS))


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


@torch.no_grad()
def calls(model, x):
    with Calls() as seen:
        model(x)
    return seen.layers, seen.norms


@torch.no_grad()
def assert_same(actual, expected, x, tolerance=1e-9):
    results = actual(x.clone()), expected(x.clone())
    for got, want in zip(*(y if isinstance(y, tuple | list) else [y] for y in results), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=tolerance * max(want.abs().max().item(), 1e-3))


def fused_exactly(model, example, *others):
    """Fuse on an input of shape `example`, and compare on new inputs of that shape and the `others`."""
    fused = fuse(randomised(model), noise(*example))
    for shape in (example, *others):
        assert_same(fused, model, noise(*shape))
    return fused
