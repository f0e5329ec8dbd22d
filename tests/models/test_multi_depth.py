"""DINOv2 against timm's, the multi-depth head against hooks, and packed layers against plain ones."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.layers import Mlp
from timm.models.vision_transformer import VisionTransformer

from trickbag.models.dinov2 import Dinov2
from trickbag.models.kernels import fixed_weights
from trickbag.models.multi_depth import MultiDepth, is_chain
from trickbag.models.packed import has_int8


def test_dinov2_is_timms_on_patches_shrunk_to_14_pixels():
    torch.manual_seed(0)
    theirs = VisionTransformer(518, 14, embed_dim=128, num_heads=2, num_classes=0, init_values=1, dynamic_img_size=True)
    for weight in theirs.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    ours = Dinov2(128)
    ours.load_published(theirs.state_dict())
    ours.head = torch.nn.Identity()

    patches = np.random.default_rng(0).standard_normal((3 * 2 * 5, 16, 16), np.float32)
    shrunk = np.stack([Image.fromarray(patch).resize((14, 14), Image.Resampling.BICUBIC) for patch in patches])
    large, small = (
        torch.from_numpy(each).view(1, 3, 2, 5, side, side).transpose(3, 4).reshape(1, 3, 2 * side, 5 * side)
        for each, side in ((patches, 16), (shrunk, 14))
    )
    torch.testing.assert_close(ours.eval()(large), theirs.eval()(small), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["test_convnext", "test_resnet", "mobilenetv3_small_050"])
@torch.no_grad()
def test_the_head_reads_the_mean_and_spread_of_each_kept_stage(name):
    network, images, maps = timm.create_model(name).eval(), torch.randn(2, 3, 64, 64) * 20, []
    hooks = [
        network.get_submodule(stage["module"]).register_forward_hook(lambda *a: maps.append(a[2].clone()))
        for stage in network.feature_info[:3]
    ]
    network(images)
    for hook in hooks:
        hook.remove()
    pooled = [part for each in maps for part in (each.mean((2, 3)), (each.var((2, 3), correction=0) + 1e-4).sqrt())]
    whole = set(network.state_dict())
    assert is_chain(network, 3, (64, 64))
    cut = MultiDepth(network, 3, 5).eval()
    torch.testing.assert_close(cut(images), cut.head(torch.cat(pooled, dim=1)), atol=1e-4, rtol=1e-4)
    assert {key for key in cut.state_dict() if not key.startswith(("head", "standardize"))} < whole


def test_a_network_that_works_between_its_parts_cannot_be_cut():
    assert not is_chain(timm.create_model("test_vit"), 2, (160, 160))


@pytest.mark.parametrize(
    ("int8", "precision", "tolerance"),
    [
        (False, torch.float32, 1e-5),
        (False, torch.bfloat16, 0.01),
        (True, torch.float32, 0.04),
        (True, torch.bfloat16, 0.04),
    ],
)
@torch.no_grad()
def test_packed_layers_agree_with_plain_ones_also_on_larger_inputs_than_the_first(int8, precision, tolerance):
    if int8 and not has_int8():
        pytest.skip("needs an x86 CPU")
    torch.manual_seed(0)
    mlp, spread = Mlp(32, 128).eval(), torch.tensor([30.0] + [1] * 31)
    first, later = torch.randn(300, 32) * spread + 2, torch.randn(7, 32) * spread * 5
    with fixed_weights(mlp, int8=int8), torch.autocast("cpu", enabled=precision == torch.bfloat16):
        found = mlp(first), mlp(later)
    for inputs, outputs in zip((first, later), found, strict=True):
        assert (outputs - mlp(inputs)).norm() / mlp(inputs).norm() < tolerance
    assert not int8 or (found[0] - mlp(first)).abs().max() > 1e-3
