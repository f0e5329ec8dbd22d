import copy

import pytest
import timm
import torch
from reparam.fusion_kit import Net, assert_same, count, fused_exactly, noise, parameters, randomised
from timm.layers import BatchNormAct2d, Conv2dSame, StdConv2d
from torch import nn
from torch.nn import functional as F

from trickbag.reparam import STYLES, ACNetBlock, QARepVGGBlock, ReparamError, RepVGGBlock, expand

each_style = pytest.mark.parametrize("style", STYLES)


def assorted():
    """Five eligible convolutions, two of them with no batch norm straight after, and four others."""
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 5, 2, 2, bias=False), BatchNormAct2d(8, eps=1e-3)),
        *(nn.Conv2d(8, 8, 3, padding="same", dilation=2, groups=8), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, (3, 5), groups=2), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"), nn.ReLU(), nn.BatchNorm2d(8)),
        *(nn.Conv2d(8, 8, 3, padding=2), nn.ReLU()),
        *(Conv2dSame(8, 8, 3, 2), nn.ReLU(), StdConv2d(8, 8, 3), nn.ReLU()),
        *(nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 2)),
    )


@torch.no_grad()
def as_if_trained(model, x):
    """Channels of very different scales, with batch norms that have learnt those."""
    randomised(model)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.mul_(10 ** torch.empty(module.out_channels, 1, 1, 1).uniform_(-3, 1))
        elif isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(x)
    return model.eval()


@each_style
def test_same_function_in_eval_mode_and_fuses_back(style):
    model = as_if_trained(assorted(), noise(8, 3, 20, 24))
    before = copy.deepcopy(model.state_dict())
    expanded = expand(model, style)
    assert sum(isinstance(part, ACNetBlock | RepVGGBlock | QARepVGGBlock) for part in expanded) == 5
    assert_same(expanded, model, noise(2, 3, 21, 26))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert count(fused_exactly(expanded, (1, 3, 20, 20), (2, 3, 21, 26))) == (9, 1)


@each_style
def test_nearly_the_same_function_in_train_mode_and_every_branch_learns(style):
    model = as_if_trained(assorted(), noise(16, 3, 20, 24)).train()
    expanded, x = expand(model, style), noise(16, 3, 20, 24)
    assert_same(expanded, model, x, tolerance=0.05)
    expanded(x).square().sum().backward()
    assert all(weight.grad.any() for name, weight in expanded.named_parameters() if name.endswith("weight"))


@each_style
def test_timm_network_keeps_its_interface_and_its_saved_form(style):
    def create():
        return timm.create_model("resnet10t", num_classes=3, channels=(8, 8, 16, 16))

    model, x = randomised(create()), noise(2, 3, 32, 32)
    expanded = expand(model, style)
    assert type(expanded) is type(model)
    assert expanded.get_classifier().out_features == 3
    assert_same(expanded.forward_features, model.forward_features, x)
    assert expanded.conv1[-1].main.bn is not None  # its batch norm belongs to the network, not to the stem
    rebuilt = expand(create(), style, fresh=True).double().eval()
    rebuilt.load_state_dict(expanded.state_dict())
    assert_same(rebuilt, model, x)
    assert count(fused_exactly(expanded, (1, 3, 32, 32))) == (count(model)[0], 0)


@each_style
@pytest.mark.parametrize("fresh", [False, True])
def test_zero_gamma_survives(style, fresh):
    unit = timm.models.resnet.BasicBlock(4, 4)
    unit.zero_init_last()
    x = torch.rand(2, 4, 5, 5)
    assert torch.equal(expand(unit, style, fresh)(x), x)


@pytest.mark.parametrize("style", ["repvgg", "qarepvgg"])
def test_a_strided_stem_trains_in_channels_last(style):
    """PyTorch's own kernel for its 1x1 branch may write out of bounds."""
    stem = expand(nn.Sequential(nn.Conv2d(3, 48, 3, 2, 1), nn.BatchNorm2d(48)), style, fresh=True)
    x, wanted = torch.randn(16, 3, 64, 64), torch.randn(16, 48, 32, 32)
    point = stem[0].point.to(memory_format=torch.channels_last).eval()
    (point(x.contiguous(memory_format=torch.channels_last)) * wanted).sum().backward()
    expected = torch.einsum("nohw,nihw->oi", wanted, x[..., ::2, ::2])
    torch.testing.assert_close(point.conv.weight.grad.flatten(1), expected, atol=0.02, rtol=1e-3)


def test_fresh_branches_start_at_full_strength():
    block = expand(nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)), "repvgg", fresh=True)[0]
    assert all(torch.equal(norm.weight, torch.ones(4)) for norm in (block.main.bn, block.point.bn, block.identity))


def test_shared_conv_stays_shared():
    conv = nn.Conv2d(4, 4, 3, padding=1)
    model = randomised(nn.Sequential(conv, nn.BatchNorm2d(4), conv, nn.BatchNorm2d(4)))
    expanded = expand(model, "acnet")
    assert expanded[0] is expanded[2]
    assert_same(expanded, model, noise(2, 4, 5, 5))


@pytest.mark.parametrize(
    ("model", "style", "message"),
    [
        ("runs/photos", "acnet", "takes a torch.nn.Module.*not str"),
        (nn.Conv2d(4, 4, 3), "dbb", "acnet, repvgg, qarepvgg"),
        (nn.Sequential(nn.Conv2d(4, 4, 1), nn.Linear(4, 4)), "acnet", "no convolution"),
        (nn.Sequential(RepVGGBlock(4, 4)), "acnet", "no convolution"),
        (Net(lambda m, x: F.conv2d(x, m.a.weight), a=nn.Conv2d(4, 4, 3)), "repvgg", "no convolution"),
    ],
)
def test_refusals(model, style, message):
    with pytest.raises(ReparamError, match=message):
        expand(model, style)


@pytest.mark.parametrize(
    ("kind", "weights", "norms"), [(ACNetBlock, 15, 3), (RepVGGBlock, 10, 3), (QARepVGGBlock, 10, 2)]
)
def test_blocks_have_the_papers_parameters(kind, weights, norms):
    assert parameters(kind(8, 8)) == weights * 8 * 8 + norms * 2 * 8


@pytest.mark.parametrize("kind", [ACNetBlock, RepVGGBlock, QARepVGGBlock])
@pytest.mark.parametrize("options", [{}, {"dilation": 2}, {"stride": 2, "padding": 0}, {"kernel_size": (3, 5)}])
def test_blocks_fuse_to_the_conv_that_they_stand_for(kind, options):
    fused = fused_exactly(kind(4, 4, groups=2, **options), (1, 4, 8, 8), (2, 4, 7, 10))
    (conv,) = fused.children()
    assert conv.weight.shape == (4, 2, *options.get("kernel_size", (3, 3)))
