import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from trickbag import tricks


def with_gradients(convolve, images, weight):
    output = convolve(images, weight)
    direction = torch.randn(output.shape, dtype=output.dtype, generator=torch.Generator().manual_seed(0))
    return output, *torch.autograd.grad(output.relu_(), (images, weight), direction)


def direct(images, weight):
    return F.conv2d(images, weight, padding=1)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.tuples(*[st.integers(1, 3)] * 3, *[st.integers(1, 14)] * 2), st.booleans())
def test_output_and_gradients_equal_a_direct_convolution(shape, channels_last):
    count, inputs, outputs, height, width = shape
    torch.manual_seed(0)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    images, weight = (
        torch.randn(size, dtype=torch.float64).contiguous(memory_format=layout).requires_grad_()
        for size in ((count, inputs, height, width), (outputs, inputs, 3, 3))
    )
    found, expected = (with_gradients(convolve, images, weight) for convolve in (tricks.winograd_conv2d, direct))
    torch.testing.assert_close(found, expected, atol=1e-10, rtol=0)


def test_float32_error_with_the_largest_tiles():
    torch.manual_seed(0)
    images, weight = torch.rand(2, 128, 12, 12), torch.randn(128, 128, 3, 3)
    expected = direct(images.double(), weight.double())
    assert (tricks.winograd_conv2d(images, weight) - expected).norm() / expected.norm() < 2e-5


@pytest.mark.parametrize(
    ("options", "is_used"),
    [
        ({}, True),
        ({"stride": 2}, False),
        ({"groups": 2}, False),
        ({"dilation": 2}, False),
        ({"padding_mode": "reflect"}, False),
    ],
)
def test_the_block_switches_only_plain_wide_convs_and_leaves_no_trace(options, is_used):
    conv, images = nn.Conv2d(128, 128, 3, padding=1, **options), torch.randn(4, 128, 12, 12)
    expected, attributes = conv(images), set(vars(conv))
    with tricks.winograd(conv):
        found = conv(images)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert torch.equal(found, expected) != is_used
    assert set(vars(copy.deepcopy(conv))) == attributes
