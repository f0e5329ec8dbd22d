"""Backbones, their dilation, and the pooling of boxes."""

import pytest
import timm
import torch
from torchvision.ops import roi_align

from trickbag import create_model, expand, tricks
from trickbag.models.structure import shrink_stem
from trickbag.tasks.dense.backbone import Backbone
from trickbag.tasks.dense.fpn import FPN, build_fpn
from trickbag.tasks.detection import matching
from trickbag.tasks.detection.model import Detector
from trickbag.tasks.detection.roi_align import RoIAlign
from trickbag.tasks.segmentation.model import FCN

SIZE = (64, 96)


def test_dilation_and_maps_equal_timms_own():
    torch.manual_seed(0)
    network = create_model("resnet10t", zero_init_last=False)
    for stage in (network.layer3, network.layer4):  # Where timm's pooling, at stride 1, blurs and ours does not.
        stage[0].downsample[2].weight.data.zero_()
    reference = timm.create_model("resnet10t", output_stride=8, features_only=True).eval()
    reference.load_state_dict(network.state_dict(), strict=False)
    backbone = Backbone(network, SIZE)
    assert backbone.dilate(8, SIZE)
    assert backbone.strides == [2, 4, 8, 8, 8]
    images = torch.randn(1, 3, *SIZE)
    for ours, theirs in zip(backbone(images), reference(images), strict=True):
        torch.testing.assert_close(ours, theirs)


def small_stem():
    shrink_stem(network := create_model("test_resnet"))
    return network


@pytest.mark.parametrize(
    ("make", "strides"),
    [
        (lambda: expand(create_model("test_resnet"), "acnet"), [2, 4, 8, 8, 8]),
        (lambda: expand(create_model("test_resnet"), "repvgg"), [2, 4, 8, 8, 8]),
        (lambda: create_model("repvgg_a0"), [2, 4, 8, 8, 8]),
        (lambda: create_model("test_efficientnet"), [2, 4, 8, 8, 8]),
        (small_stem, [2, 2, 4, 8, 8]),
        (lambda: create_model("sprint16"), [4, 8, 16, 32]),
        (lambda: create_model("test_convnext"), [4, 8, 16, 32]),
        (lambda: create_model("test_mambaout"), [4, 8, 8, 8]),
        (lambda: create_model("test_vit", size=SIZE), [16] * 6),
    ],
    ids=["acnet", "expanded", "repvgg", "efficientnet", "small stem", "sprint", "convnext", "channels last", "vit"],
)
def test_any_network_with_maps_is_a_backbone_and_keeps_no_idle_weight(make, strides):
    backbone = Backbone(make(), SIZE)
    model = FCN(build_fpn(backbone, {"width": 8, "strides": [4], "output_stride": 8}, SIZE), 3).train()
    assert backbone.strides == strides
    logits = model(torch.randn(2, 3, *SIZE))
    assert logits.shape == (2, 3, 16, 24)
    logits.sum().backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


def test_pooling_and_its_gradient_equal_torchvisions():
    torch.manual_seed(0)
    fine, coarse = (torch.randn(2, 3, side, side + 2, requires_grad=True) for side in (16, 8))
    small, large = torch.tensor([[0, 3.5, 20, 30], [100, 90, 144, 128]]), torch.tensor([[5, 2, 140, 120.0]])
    ours = RoIAlign((8, 16), 7)({"0": fine, "1": coarse}, [large, small])
    theirs = torch.cat(
        [
            roi_align(coarse, [large, large[:0]], 7, 1 / 16, 1, True),
            roi_align(fine, [small[:0], small], 7, 1 / 8, 1, True),
        ]
    )
    torch.testing.assert_close(ours, theirs)
    gradients = (torch.autograd.grad(pooled.square().sum(), (fine, coarse)) for pooled in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rate", [2, 4])
def test_winograd_computes_dilated_convolutions(rate):
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(64, 64, 3, padding=rate, dilation=rate)
    images = torch.randn(2, 64, 15, 18, requires_grad=True)

    def outputs():
        output = conv(images)
        return output, *torch.autograd.grad(output.square().mean(), (images, conv.weight))

    with tricks.winograd(conv):
        found = outputs()
    assert not torch.equal(found[0], outputs()[0])
    torch.testing.assert_close(found, outputs(), atol=1e-4, rtol=1e-4)


def small_detector():
    fpn = FPN(Backbone(create_model("sprint16"), (64, 64)), 16, (8,))
    return Detector(fpn, 1, anchor_sizes=[(16, 32)], anchor_ratios=[1], proposals=32, most_boxes=10)


def test_voting_does_not_put_two_boxes_on_one_object():
    # NMS keeps the outer two, and the many between them pull both to the middle.
    boxes = torch.tensor([[left, 0, left + 20.0, 20] for left in (10, 18, *[14] * 8)])
    rows = small_detector().select(boxes[:, None], torch.tensor([0.9, 0.85, *[0.8] * 8])[:, None], (64, 64))
    assert rows[:, 4].tolist() == pytest.approx([0.9] + [0] * 9)


@pytest.mark.parametrize("count", [0, 1, 50])
def test_matching_in_parts_equals_torchvisions(monkeypatch, count):
    monkeypatch.setattr(matching, "PAIRS_AT_ONCE", 2000)
    torch.manual_seed(0)
    true, boxes = (
        torch.cat([corners := torch.rand(n, 2) * 50, corners + 10 + torch.rand(n, 2) * 9], 1) for n in (count, 300)
    )
    rpn, roi_heads = (detector := small_detector()).rpn, detector.roi_heads
    for part, method, arguments in (
        (rpn, "assign_targets_to_anchors", ([boxes], [{"boxes": true}])),
        (roi_heads, "assign_targets_to_proposals", ([boxes], [true], [torch.arange(count) + 1])),
    ):
        torch.testing.assert_close(getattr(part, method)(*arguments), getattr(type(part), method)(part, *arguments))
