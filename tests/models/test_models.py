import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import trickbag
from trickbag.models.kernels import fast_kernels
from trickbag.models.structure import heads, measure


def on_meta(name, classes=1000):
    with torch.device("meta"):
        return trickbag.create_model(name, num_classes=classes).eval()


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "parameter_count", "multiply_adds"),
    [
        ("resnet50a", 25_557_032, 3_857_973_248),
        ("resnet50b", 25_557_032, 4_089_184_256),
        ("resnet50c", 25_576_264, 4_328_824_832),
        ("resnet50d", 25_576_264, 4_328_824_832),
        ("resnet152d", 60_212_040, 11_753_267_200),
    ],
)
def test_resnet_counts(name, parameter_count, multiply_adds):
    model = on_meta(name)
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, 224, 224, device="meta"))
    assert (parameters(model), counter.get_total_flops() // 2) == (parameter_count, multiply_adds)
    assert measure(model, (224, 224)).multiply_adds == multiply_adds


@pytest.mark.parametrize(("width", "count"), [(32, 2_923_162), (64, 11_653_978), (96, 26_192_922)])
def test_shake_shake_counts(width, count):
    assert parameters(on_meta(f"shake26_2x{width}d", 10)) == count


@pytest.mark.parametrize(("name", "count"), [("repvgg_b2g2", 70_846_376), ("repvgg_b3g2", 96_911_848)])
def test_repvgg_counts(name, count):
    assert parameters(on_meta(name)) == count


@pytest.mark.parametrize("depth", [18, 34, 50, 101, 152])
def test_each_tweak_is_one_step_from_the_last(depth):
    a, b, c, d = (
        {name: repr(layer) for name, layer in on_meta(f"resnet{depth}{v}").named_modules() if not any(layer.children())}
        for v in "abcd"
    )

    def changed(before, after):
        return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}

    strided = {f"layer{stage}.0.conv{conv}" for stage in (2, 3, 4) for conv in (1, 2)}
    assert changed(a, b) == (strided if depth >= 50 else set())
    assert {name.split(".")[0] for name in changed(b, c)} == {"conv1"}
    assert {name.split(".")[2] for name in changed(c, d)} == {"downsample"}


@pytest.mark.parametrize("size", [33, 100, 240])
def test_resnet_d_takes_odd_sizes(size):
    assert trickbag.create_model("resnet18d", 7).eval()(torch.zeros(1, 3, size, size)).shape == (1, 7)


def test_a_shake_network_is_random_in_training_only():
    model, x = trickbag.create_model("shake26_2x32d", 10), torch.randn(2, 3, 9, 9)
    assert not torch.equal(model(x), model(x))
    assert torch.equal(model.eval()(x), model(x))


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(trickbag.InputError, match="Did you mean resnet50d"):
        trickbag.create_model("resnet50-d")
    with pytest.raises(trickbag.InputError, match=r"Did you mean resnet18\.a1_in1k"):
        trickbag.create_model("resnet18.a1_in1")


@pytest.mark.parametrize(
    ("name", "count"), [("resnet18", 1), ("repvit_m0_9", 2), ("deit_tiny_distilled_patch16_224", 2)]
)
def test_every_head_is_found(name, count):
    assert [len(head.weight) for head in heads(on_meta(name, 7))] == [7] * count


@pytest.mark.parametrize(("options", "side"), [({"stride": 2}, 7), ({"groups": 2}, 1), ({"groups": 2}, 3)])
def test_a_workaround_computes_the_layer_itself(options, side):
    conv, x = torch.nn.Conv2d(4, 6, 1, **options).double(), torch.randn(5, 4, side, side).double()
    with fast_kernels(conv, winograd=False):
        assert "forward" in vars(conv)
        found = conv(x)
    torch.testing.assert_close(found, conv(x))
    assert "forward" not in vars(conv)
