import copy

import numpy as np
import pytest
import torch
from torch import nn

from trickbag.models.spec import ModelSpec
from trickbag.models.structure import heads
from trickbag.tasks.classification.cam import activation_maps

PLAIN = ModelSpec("", (0, 0, 0), (1, 1, 1))


def build(name, size):
    torch.manual_seed(0)
    return ModelSpec(name, PLAIN.mean, PLAIN.std).build(3, size)


def noise(size):
    return np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)


def test_a_pooled_linear_head_gives_the_original_cam():
    model, view = build("sprint16", (96, 128)).eval(), noise((96, 128))
    with torch.no_grad():
        image = torch.tensor(view).permute(2, 0, 1)[None] / 255
        features = model.stages(model.act(model.norm(model.maxpool(model.conv(image)))))[0]
        cam = torch.einsum("c,chw->hw", model.fc.weight[2] - model.fc.weight.mean(0), features)
    expected = (cam - cam.mean()).relu()
    (heat,) = activation_maps(model, PLAIN, [view], [2], 60)
    np.testing.assert_allclose(heat, expected / expected.max(), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "size"),
    [("test_vit", (64, 96)), ("test_convnext", (96, 160)), ("test_mambaout", (96, 160)), ("repmlp_cifar", (24, 32))],
)
def test_the_map_finds_the_patch_that_decides_the_class(name, size):
    """The head is set to tell a white patch at the upper right from a blank picture."""
    model = build(name, size).eval()
    blank = np.zeros((*size, 3), dtype=np.uint8)
    marked = blank.copy()
    marked[: size[0] // 4, -size[1] // 4 :] = 255
    (head,), seen = heads(model), []
    with torch.no_grad(), head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(torch.tensor(np.stack([marked, blank])).permute(0, 3, 1, 2) / 255)
        nn.init.zeros_(head.weight)[1] = seen[0][0] - seen[0][1]
    (heat,) = activation_maps(model, PLAIN, [marked], [1], 60)
    row, column = (np.array(np.unravel_index(heat.argmax(), heat.shape)) + 0.5) / heat.shape
    assert heat.shape[1] / heat.shape[0] == pytest.approx(size[1] / size[0])
    assert row < 0.5
    assert column > 0.5


def test_the_network_is_left_as_it_was():
    model = build("sprint16", (32, 32))
    model(torch.rand(2, 3, 32, 32)).sum().backward()
    model.norm.eval()
    model.conv.requires_grad_(False)

    def state():
        flags = [(module.training, len(module._forward_hooks)) for module in model.modules()]
        gradients = [(parameter.requires_grad, parameter.grad) for parameter in model.parameters()]
        return copy.deepcopy([flags, gradients, model.state_dict(), torch.get_rng_state()])

    before = state()
    with torch.no_grad():
        assert activation_maps(model, PLAIN, [noise((32, 32))], [0], 60)[0].max() == 1
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_a_network_without_places_has_no_map():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    assert activation_maps(model, PLAIN, [noise((8, 8))], [0], 60) == [None]
