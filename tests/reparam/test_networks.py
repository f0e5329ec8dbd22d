"""Whole networks: layer counts against timm's own fusion, parameter counts against the papers'."""

import pytest
import timm
import torch
from reparam.fusion_kit import calls, count, fused_exactly, noise, parameters

from trickbag.models import create_model, repmlp
from trickbag.reparam import fuse, fuse_with_report


@pytest.mark.parametrize(
    ("name", "before", "at_most"),
    [
        ("repvgg_a0", (45, 61), (23, 0)),
        ("mobileone_s0", (192, 226), (44, 0)),
        ("fastvit_t8", (69, 70), (53, 10)),
        ("repvit_m0_9", (128, 108), (104, 0)),
        ("repghostnet_050", (96, 112), (96, 48)),
        ("resnet50d", (56, 55), (56, 0)),
    ],
)
def test_no_more_layers_than_timm_leaves(name, before, at_most):
    model = timm.create_model(name)
    assert count(model) == before
    fused = fused_exactly(model, (1, 3, 32, 32), (2, 3, 33, 65))
    assert count(fused) == calls(fused, noise(2, 3, 33, 40))
    assert all(left <= limit for left, limit in zip(count(fused), at_most, strict=True))


def test_transformer_keeps_no_unfused_copy():
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1, init_values=0.5)
    assert not fuse_with_report(model, torch.randn(1, 3, 32, 32))[1].size_conditions
    fused_exactly(model, (1, 3, 32, 32), (3, 3, 32, 32))


@pytest.mark.parametrize(
    ("build", "training", "deployed"),
    [
        (lambda: timm.create_model("repvgg_a0"), 9_108_968, 8_309_384),
        (lambda: timm.create_model("repvgg_b1g4"), 39_966_056, 36_125_416),
        (lambda: create_model("repvgg_b1g2"), 45_782_376, 41_360_104),
        (repmlp.repmlp_res50, 41_071_144, 40_871_528),
        (repmlp.repmlp_res50_light, 87_038_248, 86_142_440),
    ],
)
def test_parameter_counts(build, training, deployed):
    with torch.device("meta"):  # initialising takes longer than fusing, and no count depends on the values
        model = build()
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.fill_(2**-10)
    assert parameters(model) == training
    assert parameters(fuse(model, torch.zeros(1, 3, 224, 224))) == deployed
