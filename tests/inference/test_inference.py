import numpy as np
import pytest
import torch
from torch import nn

from trickbag.models.kernels import fixed_weights


class Mixed(nn.Module):
    def __init__(self, dilation):
        super().__init__()
        self.conv = nn.Conv2d(128, 160, 3, padding=dilation, dilation=dilation)
        self.linear, self.unbiased = nn.Linear(160, 24), nn.Linear(24, 8, bias=False)

    def forward(self, images):
        return self.unbiased(self.linear(self.conv(images).permute(0, 2, 3, 1)))


@pytest.mark.parametrize("dilation", [1, 2])
def test_fixed_weights_give_the_plain_result_at_changing_shapes(dilation):
    torch.manual_seed(0)
    model, exact = Mixed(dilation), Mixed(dilation).double()
    exact.load_state_dict(model.state_dict())
    with torch.no_grad(), fixed_weights(model):
        for shape in [(9, 128, 7, 7), (20, 128, 7, 7), (3, 128, 12, 15), (1, 128, 4, 4), (9, 128, 7, 7)]:
            images = torch.randn(shape)
            np.testing.assert_allclose(model(images), exact(images.double()), atol=5e-5)


def test_weights_that_change_between_blocks_are_used_and_gradients_flow_within_one():
    torch.manual_seed(0)
    model, images = Mixed(1), torch.randn(9, 128, 7, 7)
    with torch.no_grad():
        for _ in range(2):
            with fixed_weights(model):
                found = model(images)
            np.testing.assert_allclose(found, model(images), atol=5e-4)
            for weight in model.parameters():
                weight.mul_(-2)
    expected = torch.autograd.grad(model(images).mean(), model.conv.weight)
    with fixed_weights(model):
        torch.testing.assert_close(torch.autograd.grad(model(images).mean(), model.conv.weight), expected)
