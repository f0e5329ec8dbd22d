import pytest
import torch
from reparam.fusion_kit import Net, count, fused_exactly, noise, parameters, randomised
from torch import nn

from trickbag.models.repmlp import RepMLPBlock, repmlp_cifar, repmlp_res50, repmlp_res50_light
from trickbag.reparam import fuse_with_report


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(4, 8, 1), (4, 8, 2), (6, 3, 3), (4, 4, 4)])
@pytest.mark.parametrize(("size", "layers"), [((4, 5), 1), ((8, 15), 3)])
def test_fused_block_is_fully_connected_layers_alone(inputs, outputs, groups, size, layers):
    block = RepMLPBlock(inputs, outputs, size, (4, 5), groups)
    fused = fused_exactly(block, (1, inputs, *size), (3, inputs, *size))
    assert count(fused) == (layers, 0)
    (mixer,) = (module for module in fused.modules() if isinstance(module, nn.Conv2d))
    assert mixer.weight.shape == (outputs * 20, inputs * 20 // groups, 1, 1)


def test_partitions_see_each_other_only_through_the_global_perceptron():
    block, x = randomised(RepMLPBlock(2, 2, (4, 8), (4, 4))), noise(1, 2, 4, 8)
    shuffled = torch.cat([x[..., :4].flip(3), x[..., 4:]], 3)  # the left partition keeps its mean
    torch.testing.assert_close(block(shuffled)[..., 4:], block(x)[..., 4:])
    assert not torch.allclose(block(shuffled)[..., :4], block(x)[..., :4])
    brighter = torch.cat([x[..., :4] + 5, x[..., 4:]], 3)
    assert not torch.allclose(block(brighter)[..., 4:], block(x)[..., 4:])


def test_pure_mlp_has_no_spatial_kernel_once_fused():
    model = randomised(repmlp_cifar(5, (16, 24)))
    fused, report = fuse_with_report(model, noise(1, 3, 16, 24))
    assert not report.size_conditions
    assert count(fused)[1] == 0
    assert {module.kernel_size for module in fused.modules() if isinstance(module, nn.Conv2d)} == {(1, 1)}


@pytest.mark.parametrize(
    ("build", "size"), [(repmlp_res50, (96, 160)), (repmlp_res50_light, (320, 320)), (repmlp_cifar, (64, 28))]
)
def test_sizes_and_classifier(build, size):
    with torch.device("meta"):
        model = build(7, size)
        assert model(torch.empty(2, 3, *size)).shape == (2, 7)
    assert model.get_classifier().out_features == 7
    assert parameters(model.get_classifier()) > 0
    with pytest.raises(ValueError, match=r"multiples of .* not 50x64"):
        build(7, (50, 64))


def test_every_residual_unit_can_start_as_the_identity():
    model = repmlp_res50_light(2, (32, 32)).eval()
    for unit in (*model.layer2[1:], *model.layer3[1:]):
        unit.zero_init_last()
        x = torch.rand(1, unit.bn.num_features, *[4 if unit in model.layer2 else 2] * 2)
        assert torch.equal(unit(x), x)


def test_block_written_another_way_fuses_too():
    def forward(m, x):
        tiles = x.reshape(-1, 4, 2, 3, 2, 3).permute(0, 2, 4, 1, 3, 5)
        mixed = m.norm(m.fc(tiles.reshape(-1, 4 * 9, 1, 1)).reshape(-1, 8 * 9)).reshape(-1, 2, 2, 8, 3, 3)
        local = 0
        for conv in m.local:
            local += conv(tiles.reshape(-1, 4, 3, 3))
        mixed += local.reshape(-1, 2, 2, 8, 3, 3)
        return mixed.permute(0, 3, 1, 4, 2, 5).reshape(-1, 8, 6, 6)

    local = nn.ModuleList(nn.Sequential(nn.Conv2d(4, 8, k, 1, k // 2, groups=2), nn.BatchNorm2d(8)) for k in (1, 3, 5))
    model = Net(forward, fc=nn.Conv2d(36, 72, 1, groups=2), norm=nn.BatchNorm1d(72), local=local)
    assert count(fused_exactly(model, (1, 4, 6, 6), (3, 4, 6, 6))) == (1, 0)
