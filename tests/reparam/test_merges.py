"""Each kind of merge, and each case that must be left alone."""

import pytest
import torch
from reparam.fusion_kit import Net, assert_same, calls, count, fused_exactly, noise, randomised
from torch import nn
from torch.nn import Sequential as Series
from torch.nn import functional as F

from trickbag import fuse

C = 16


def conv(kernel=3, padding=None, inputs=C, outputs=C, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2 if padding is None else padding, **options)


def bn(channels=C, **options):
    return nn.BatchNorm2d(channels, **options)


def parallel(*branches):
    return Net(lambda m, x: sum(branch(x) for branch in m.branches), branches=nn.ModuleList(branches))


def two(function, a=None, b=None, **parts):
    return Net(function, a=a or Series(conv(), bn()), b=b or Series(conv(1), bn()), **parts)


def in_place(m, x):
    y = m.a(x)
    y += m.b(x)
    y -= x
    return y.mul_(0.5).relu_()


def write_through_view(m, x):
    y = m.a[0](x)
    y[:, :2] = 0
    return m.a[1](y)


def write_after_read(m, x):
    y = x.sin()
    first = m.a(y)
    y[:, 0].zero_()
    return first + m.b(y)


def activate_between_reads(m, x):
    y = x.sin()
    first = m.a(y)
    F.relu(y, inplace=True)
    return first + m.b(y)


def shared_output(m, x):
    y = m.a[0](x)
    return m.a[1](y), y


def reads_size(m, x):
    y = m.a(x)
    batch, _, height, width = y.shape
    return m.b(y).view(batch, -1, height * width)


# name: (model, layers left, batch norms left)
IMAGES = {
    "conv, norm": lambda: (Series(conv(), bn(eps=1e-3)), 1, 0),
    "norm without affine": lambda: (Series(conv(bias=False), bn(affine=False)), 1, 0),
    "groups, dilation, stride": lambda: (Series(conv(3, 0, stride=2, dilation=2, groups=4), bn()), 1, 0),
    "norm, unpadded conv": lambda: (Series(bn(), conv(3, 0, groups=2)), 1, 0),
    "norm, reflected conv": lambda: (Series(bn(), conv(padding_mode="reflect")), 1, 0),
    "norm, zero-padded conv": lambda: (Series(bn(), conv()), 1, 1),
    "norm, two readers": lambda: (
        Net(lambda m, x: m.a(y := m.n(x)) * m.b(y), n=bn(), a=conv(1), b=conv(1)), 2, 0),
    "norm of batch statistics": lambda: (Series(conv(), bn(track_running_stats=False)), 1, 1),
    "norm after a sum": lambda: (two(lambda m, x: m.n(m.a(x) + m.b(x.relu())), n=bn()), 2, 0),
    "norm after a concatenation": lambda: (
        two(lambda m, x: m.n(torch.cat([m.a(x), m.b(x)], 1)), n=bn(2 * C)), 2, 0),
    "norm, pooling, linear": lambda: (
        Series(bn(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(C, 3)), 1, 0),
    "norm, mean, linear": lambda: (
        Net(lambda m, x: m.f(m.n(x).mean((2, 3))), n=bn(), f=nn.Linear(C, 3)), 1, 0),
    "norm plus identity": lambda: (parallel(bn(), nn.Identity()), 0, 1),
    "transposed conv, norm": lambda: (Series(nn.ConvTranspose2d(C, 8, 3, 2, 1, 1, groups=2), bn(8)), 1, 0),
    "non-square kernels": lambda: (
        parallel(conv((1, 3), (0, 1)), conv((5, 1), (2, 0)), conv((5, 3), (2, 1))), 1, 0),
    "mixed groups": lambda: (parallel(conv(groups=2), conv(groups=C), conv(1, groups=4), bn()), 1, 0),
    "mixed dilations": lambda: (parallel(conv(5), conv(3, 2, dilation=2), nn.Identity()), 1, 0),
    "one dilation": lambda: (parallel(conv(3, 3, dilation=3), conv(1), bn()), 1, 0),
    "far dilations": lambda: (parallel(conv(), conv(3, 6, dilation=6), conv(1)), 2, 0),
    "stride 2": lambda: (parallel(conv(stride=2), conv(1, stride=2), nn.AvgPool2d(3, 2, 1)), 1, 0),
    "strided slice": lambda: (Net(lambda m, x: m.a(x) + x[:, :, ::2, ::2], a=conv(stride=2)), 1, 0),
    "padding 0 and a crop": lambda: (
        two(lambda m, x: m.a(x) + m.b(x[..., 1:-1, 1:-1]), a=conv(3, 0)), 1, 0),
    "even kernels, same padding": lambda: (parallel(conv(4, "same"), conv(2, "same"), bn()), 1, 0),
    "one padding mode": lambda: (parallel(*(conv(k, padding_mode="circular") for k in (1, 3, 5))), 1, 0),
    "two padding modes": lambda: (parallel(conv(), conv(padding_mode="replicate")), 2, 0),
    "pooling branch": lambda: (parallel(conv(), Series(nn.AvgPool2d(3, 1, 1), bn())), 1, 0),
    "1x1, pooling branch": lambda: (
        parallel(conv(), Series(conv(1, bias=False), nn.AvgPool2d(3, 1, 1), bn())), 1, 0),
    "pooling that skips padding": lambda: (
        parallel(conv(), nn.AvgPool2d(3, 1, 1, count_include_pad=False)), 1, 0),
    "pooling alone": lambda: (parallel(nn.AvgPool2d(3, 1, 1), nn.Identity()), 0, 0),
    "scales and subtraction": lambda: (
        two(lambda m, x: 1 - (x + m.g.view(1, -1, 1, 1) * (m.a(x) - m.b(x) / 3)), g=torch.randn(C)), 1, 0),
    "alpha": lambda: (two(lambda m, x: torch.sub(-m.a(x), m.b(x), alpha=0.3)), 1, 0),
    "another term between": lambda: (two(lambda m, x: m.a(x) + x.relu() + m.b(x)), 1, 0),
    "1x1, 3x3": lambda: (Series(conv(1, bias=False, groups=2), conv(stride=2, groups=2), bn()), 1, 0),
    "biased 1x1, unpadded 3x3": lambda: (Series(conv(1, 1), bn(), conv(3, 0)), 1, 0),
    "biased 1x1, zero-padded 3x3": lambda: (Series(conv(1), conv()), 2, 0),
    "3x3, 1x1": lambda: (Series(conv(stride=2), bn(), conv(1)), 1, 0),
    "3x3, padded 3x3": lambda: (Series(conv(outputs=64, bias=False), conv(inputs=64)), 2, 0),
    "bottleneck": lambda: (Series(conv(1, outputs=2, bias=False), conv(inputs=2)), 2, 0),
    "depthwise, pointwise": lambda: (Series(conv(groups=C), bn(), conv(1)), 2, 0),
    "functional, derived weights": lambda: (
        Net(lambda m, x: F.conv2d(x, m.w - m.w.mean(), padding=1) + F.conv2d(x, weight=m.w[..., :1, :1]),
            w=torch.randn(C, C, 3, 3)), 1, 0),
    "shared conv": lambda: (Net(lambda m, x: m.n(m.a(m.a(x).relu())), a=conv(), n=bn()), 2, 0),
    "doubled": lambda: (Net(lambda m, x: (y := m.a(x)) + y, a=conv()), 1, 0),
    "shared output": lambda: (two(shared_output), 1, 1),
    "size read between": lambda: (two(reads_size, a=conv(stride=2), b=bn()), 1, 0),
    "in place": lambda: (two(in_place), 1, 0),
    "write through a view": lambda: (two(write_through_view), 1, 1),
    "write after a read": lambda: (two(write_after_read), 2, 0),
    "activation between reads": lambda: (two(activate_between_reads), 2, 0),
}  # fmt: skip


@pytest.mark.parametrize("name", IMAGES)
def test_images(name):
    model, layers, norms = IMAGES[name]()
    fused = fused_exactly(model, (1, C, 8, 8), (3, C, 7, 12))
    assert calls(fused, noise(2, C, 9, 9)) == (layers, norms)


def lora(m, x):
    return m.base(x) + 0.25 * m.up(m.drop(m.down(x.to(m.down.weight.dtype))))


def linear(inputs=64, outputs=64):
    return nn.Linear(inputs, outputs)


TOKENS = {
    "parallel": lambda: (parallel(linear(), linear(), nn.Identity()), 1),
    "lora": lambda: (Net(lora, base=linear(), down=linear(64, 4), up=linear(4, 64), drop=nn.Dropout()), 1),
    "lora by matmul": lambda: (
        Net(lambda m, x: m.f(x) + x @ m.a.T @ m.b.T * 2,
            f=linear(), a=torch.randn(4, 64), b=torch.randn(64, 4)), 1),
    "low rank alone": lambda: (Series(linear(64, 4), linear(4, 64)), 2),
    "wide middle": lambda: (Series(linear(64, 256), linear(256, 64)), 1),
    "norm between transposes": lambda: (
        Net(lambda m, x: m.n(m.f(x).transpose(1, 2)).transpose(1, 2), f=linear(), n=nn.BatchNorm1d(64)), 1),
    "norm of flattened tokens": lambda: (
        Net(lambda m, x: m.n((y := m.f(x)).flatten(0, 1)).reshape_as(y),
            f=linear(), n=nn.BatchNorm1d(64)), 1),
}  # fmt: skip


@pytest.mark.parametrize("name", TOKENS)
def test_tokens(name):
    model, layers = TOKENS[name]()
    fused = fused_exactly(model, (1, 5, 64), (3, 7, 64))
    assert count(fused) == calls(fused, noise(2, 3, 64)) == (layers, 0)


def test_norm_over_tokens_is_not_taken_for_one_over_features():
    assert count(fused_exactly(Series(linear(8, 8), nn.BatchNorm1d(8)), (2, 8, 8))) == (1, 1)


@pytest.mark.parametrize("dims", [1, 3])
def test_other_ranks(dims):
    layer, norm = getattr(nn, f"Conv{dims}d"), getattr(nn, f"BatchNorm{dims}d")
    model = parallel(Series(layer(4, 4, 3, padding=1), norm(4)), layer(4, 4, 1), norm(4))
    assert count(fused_exactly(model, (1, 4, *[5] * dims), (2, 4, *[4] * dims))) == (1, 0)


def test_norms_on_both_sides_of_a_flattened_linear():
    model = Series(bn(4), nn.Flatten(), linear(4 * 6, 5), nn.BatchNorm1d(5))
    assert count(fused_exactly(model, (1, 4, 2, 3), (3, 4, 6, 1))) == (1, 0)


def test_conv_beside_a_linear_layer():
    model = Net(
        lambda m, x: m.f(x.flatten(1)).view(-1, 6, 4, 5) - m.a(x),
        f=linear(4 * 20, 6 * 20),
        a=Series(conv(3, 1, 4, 6, groups=2), bn(6)),
    )
    assert count(fused_exactly(model, (1, 4, 4, 5), (3, 4, 4, 5))) == (1, 0)


def test_conv_before_a_linear_layer_with_another_map_of_the_same_area():
    model = Series(conv(3, 1, 2, 8), nn.Flatten(), linear(8 * 24, 3))
    assert count(fused_exactly(model, (1, 2, 4, 6), (3, 2, 4, 6), (2, 2, 6, 4))) == (1, 0)


def test_branches_that_line_up_at_even_sizes_only():
    model = parallel(conv(stride=2), nn.AvgPool2d(2))
    fused = fused_exactly(model, (1, C, 8, 8), (2, C, 6, 10), (2, C, 3, 3))  # at 3 the original broadcasts
    assert count(fused) == (1, 0)


def test_layer_called_twice_stays_one_layer():
    assert count(fused_exactly(Net(lambda m, x: m.a(m.a(x).relu()), a=conv()), (1, C, 4, 4))) == (1, 0)


@pytest.mark.parametrize(("sign", "norms_left"), [(1, 0), (-1, 1)])
def test_a_norm_crosses_a_max_pool_only_if_it_keeps_the_order_of_values(sign, norms_left):
    model = randomised(Series(conv(), nn.MaxPool2d(3, 2, 1, ceil_mode=True), bn()))
    model[2].weight.data[0] *= sign
    fused = fuse(model, noise(2, C, 9, 9))
    assert_same(fused, model, noise(3, C, 12, 7))
    assert count(fused) == (1, norms_left)
