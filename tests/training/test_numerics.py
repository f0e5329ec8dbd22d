"""The fast number types give the gradients of float32, and a skipped step harms nothing."""

import itertools

import pytest
import torch
from pictures import weights
from timm.layers import Conv2dSame
from torch import nn

from trickbag import TrainingDiverged
from trickbag.hardware import find_hardware
from trickbag.models.kernels import fast_kernels
from trickbag.recipe import Recipe
from trickbag.tasks.classification.task import Classification
from trickbag.training.optimizers import make_scaler, update_loss_scale

SHAPES = [(1, 1), (1, 2), (2, 1), (5, 1), (2, 2), (3, 3), (7, 2), (1, 5), (11, 10)]
CONVS = [(3, 2, 1), (3, 1, 1), (1, 2, 0), (5, 2, 2), (7, 4, 3), ((1, 3), 2, (0, 1)), (3, (1, 2), 1), (7, 1, 3)]


def test_a_cpu_with_bfloat16_trains_in_it(train):
    is_native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    assert train().recipe.precision == ("bfloat16" if is_native else "float32")


@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("kind", "inputs", "groups"), [(nn.Conv2d, 3, 1), (nn.Conv2d, 64, 1), (nn.Conv2d, 64, 64), (Conv2dSame, 8, 1)]
)
def test_each_fast_path_has_the_gradients_of_float64_on_small_and_odd_maps(precision, kind, inputs, groups):
    hardware = find_hardware("cpu")
    torch.manual_seed(0)
    for (kernel, stride, padding), shape in itertools.product(CONVS, SHAPES):
        conv = hardware.place(kind(inputs, 64, kernel, stride, padding, groups=groups))
        x = torch.randn(4, inputs, *shape).contiguous(memory_format=hardware.memory_format).requires_grad_()
        exact = torch.func.functional_call(
            conv, {name: each.double() for name, each in conv.named_parameters()}, x.double()
        )
        upstream = torch.randn_like(exact)
        expected = torch.autograd.grad(exact, (x, conv.weight), upstream)
        torch.full((2 * conv.weight.numel(),), torch.nan)  # What a kernel fails to write should not be zeros by luck.
        with fast_kernels(conv), hardware.autocast(precision):
            output = conv(x)
        for found, wanted in zip(
            torch.autograd.grad(output, (x, conv.weight), upstream.to(output)), expected, strict=True
        ):
            assert (found - wanted).abs().max() <= 0.03 * wanted.abs().max(), (kernel, stride, shape)


@pytest.mark.parametrize("precision", ["float16", "float32"])
def test_the_weights_survive_hundreds_of_skipped_steps(precision):
    weight = nn.Parameter(torch.ones(1))
    optimizer, scaler = (
        torch.optim.SGD([weight], 0.25, fused=True),
        make_scaler(Recipe(precision=precision), torch.device("cpu")),
    )
    for slope in [torch.inf] * 300 + [1.0]:
        scaler.scale(weight * slope).backward()
        scaler.step(optimizer)
        optimizer.zero_grad()
        update_loss_scale(scaler, torch.zeros(()))
    assert weight.item() == 0.75


def test_a_run_whose_steps_are_all_skipped_does_not_pass_for_trained(train, monkeypatch):
    loss = Classification.loss

    def with_infinite_gradients(*given):
        (value := loss(*given)).register_hook(lambda gradient: gradient * torch.inf)
        return value

    monkeypatch.setattr(Classification, "loss", with_infinite_gradients)
    with pytest.raises(TrainingDiverged):
        train(epochs=4)


def test_a_resnet_at_16_pixels_keeps_finite_weights(train):
    run = train(model="resnet18", small_stem=False, optimizer="sgd", lr=0.01)
    assert all(tensor.abs().max() < 1e3 for tensor in weights(run).values())
