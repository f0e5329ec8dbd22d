"""The result of `fuse` is an ordinary module, and `fuse` says what it did or why it cannot."""

import copy
import dataclasses
import math
import pickle

import onnxruntime
import pytest
import torch
from reparam.fusion_kit import Net, assert_same, calls, count, fused_exactly, noise, randomised
from timm.layers import Conv2dSame
from torch import nn
from torch.nn import functional as F

from trickbag.reparam import ReparamError, RepVGGBlock, fuse, fuse_with_report


def with_block(function):
    return Net(function, block=RepVGGBlock(4, 4))


def positions(m, x):
    y = m.block(x)
    ramp = torch.arange(y.shape[-1], device=y.device).to(y.dtype) / y.size(-1)
    return (y + ramp + torch.ones(y.shape[0], 1, 1, 1, dtype=y.dtype)).view(y.size(0), -1)


def by_width(m, x):
    return m.block(x) if x.shape[-1] > 6 else -m.block(x)


def into_zeros(m, x):
    out = torch.zeros(4, 1, 1, dtype=x.dtype)
    out += m.block(x).mean((0, 2, 3)).view(4, 1, 1)
    return out


def writes_input_then_branches(m, x):
    x[:, 0] = 2 * x[:, 1] + x[:, 0]
    return by_width(m, x)


SIZE_READERS = {
    "positions": positions,
    "resize": lambda m, x: F.interpolate(m.block(F.max_pool2d(x, 2)), size=x.shape[2:]),
    "arithmetic": lambda m, x: m.block(x)[..., : math.ceil(x.shape[3] / 2)] * x.shape[2] ** -0.5 / x.numel(),
    "isinstance": lambda m, x: m.block(x) * (x.shape[2] if isinstance(x.shape[2], int) else 0),
    "branch": by_width,
    "length": lambda m, x: m.block(x).reshape(len(x), -1),
    "loop": lambda m, x: torch.stack([image.sum() for image in m.block(x)]),
    "chunks": lambda m, x: torch.cat([m.block(part) for part in x.chunk(2)]),
    "root": lambda m, x: m.block(x) / math.sqrt(x.shape[3]),
    "squeeze": lambda m, x: (y := m.block(x).squeeze()) * y.dim(),
    "into zeros": into_zeros,
    "writes its input": writes_input_then_branches,
    "writes a view of its input": lambda m, x: x[:, :2].mul_(3).sum() + by_width(m, x),
}


@pytest.mark.parametrize("name", SIZE_READERS)
def test_code_that_reads_sizes_works_at_every_size(name):
    fused = fused_exactly(with_block(SIZE_READERS[name]), (1, 4, 8, 8), (3, 4, 5, 4), (2, 4, 8, 11))
    assert count(fused) == calls(fused, noise(1, 4, 8, 8)) == (1, 0)


def test_same_padding_stays_fused_at_every_size():
    model = nn.Sequential(Conv2dSame(3, 4, 3, stride=2), nn.BatchNorm2d(4))
    fused = fused_exactly(model, (1, 3, 8, 8), (2, 3, 7, 10))
    assert calls(fused, noise(2, 3, 7, 10)) == (1, 0)


@pytest.mark.parametrize("function", [positions, by_width])
def test_eval_to_deepcopy_and_pickle(function):
    model = randomised(with_block(function))
    fused = fuse(model, noise(1, 4, 8, 8))
    assert not any(module.training for module in fused.modules())
    single = pickle.loads(pickle.dumps(copy.deepcopy(fused))).train().eval().to(torch.float32)
    for shape in ((2, 4, 8, 8), (3, 4, 5, 5)):
        assert_same(fused, model, noise(*shape))
        assert_same(single, copy.deepcopy(model).float(), noise(*shape).float(), 1e-5)
    assert single.to("meta")(torch.empty(2, 4, 5, 5, device="meta")).is_meta


def test_model_in_train_mode_is_fused_in_eval_mode_and_left_untouched():
    model = randomised(nn.Sequential(RepVGGBlock(4, 4), nn.Dropout(), nn.PReLU())).train()
    before = copy.deepcopy(model.state_dict())
    fused = fuse(model, noise(2, 4, 6, 6))
    assert all(module.training for module in model.modules())
    assert_same(fused, copy.deepcopy(model).eval(), noise(2, 4, 6, 6))
    for parameter in fused.parameters():
        parameter.detach().zero_()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lower_precision_under_inference_mode(dtype):
    model = randomised(RepVGGBlock(4, 4)).to(dtype)
    with torch.inference_mode():
        fused = fuse(model, noise(1, 4, 6, 6).to(dtype))
    assert_same(fused, model, noise(2, 4, 6, 6).to(dtype), 10 * torch.finfo(dtype).eps)


def test_a_cast_that_did_nothing_for_the_example_still_prevents_an_overflow_in_half_precision():
    model = with_block(lambda m, x: m.block(x).float().square().mean(1)).eval()
    fused, large = fuse(model, torch.randn(1, 4, 6, 6)), torch.full((1, 4, 6, 6), 1000.0)
    assert calls(fused, large) == (1, 0)
    assert_same(fused.half(), model.half(), large.half(), 1e-2)


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    extra: dict


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.block = nn.Embedding(5, 6), RepVGGBlock(4, 4)

    def forward(self, image, tokens):
        return Scores(self.block(image), {"tokens": (self.table(tokens), None)})


def test_several_inputs_and_structured_outputs():
    model, inputs = randomised(TwoInputs()), (noise(1, 4, 6, 6), torch.tensor([1, 4]))
    got, want = fuse(model, inputs)(inputs[0], tokens=inputs[1]), model(*inputs)
    assert type(got) is Scores
    torch.testing.assert_close(vars(got), vars(want))


def test_onnx_export_with_a_free_batch_axis(tmp_path):
    model = randomised(with_block(lambda m, x: positions(m, x) * (x.shape[-1] > 6 and 2))).float()
    fused = fuse(model, torch.randn(1, 4, 8, 8))
    path, axes = tmp_path / "model.onnx", ({0: torch.export.Dim("batch")},)
    torch.onnx.export(fused, (torch.randn(2, 4, 8, 8),), path, dynamo=True, dynamic_shapes=axes, verbose=False)
    session = onnxruntime.InferenceSession(path)
    for batch in (1, 3):
        x = torch.randn(batch, 4, 8, 8)
        (got,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        torch.testing.assert_close(torch.from_numpy(got), model(x), rtol=1e-4, atol=1e-4)


def test_report_names_what_was_merged_and_why_the_rest_was_left():
    layers = [nn.Conv2d(4, 32, 1), nn.BatchNorm2d(32), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()]
    layers += [nn.Conv2d(32, 2, 1), nn.Conv2d(2, 32, 1), nn.ReLU(), nn.BatchNorm2d(32)]
    _, report = fuse_with_report(randomised(nn.Sequential(*layers)), noise(1, 4, 6, 6))
    assert [merge.parts for merge in report.merged] == [("0", "1")]
    reasons = {left.parts: left.reason for left in report.left}
    assert set(reasons) == {("0", "1", "2"), ("4", "5"), ("7",)}
    assert "border" in reasons["0", "1", "2"]
    assert "slower" in reasons["4", "5"]
    assert report.relative_error < 1e-12
    assert not report.size_conditions
    assert "left 4, 5: " in str(report)


def test_report_names_the_line_that_branches_on_a_size():
    _, report = fuse_with_report(randomised(with_block(by_width)), noise(1, 4, 8, 8))
    assert report.size_conditions == (f"test_fused_module.py:{by_width.__code__.co_firstlineno + 1} depends on a size",)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: m.block(x) if x.sum() > 0 else x, r"Cannot trace.*test_fused_module.py:\d+.*values"),
        (lambda m, x: m.block(x) * x.max().item(), "Cannot trace.*item"),
        (lambda m, x: torch.from_numpy(x.numpy() * 2), "Cannot trace.*numpy"),
        (lambda m, x: m.block(x) + torch.randn(8), "differs from the original.*random"),
        (lambda m, x: m.block(x[:, :3]), "fails on the example input"),
    ],
)
def test_untraceable_model_gets_a_clear_error(function, message):
    with pytest.raises(ReparamError, match=message):
        fuse(with_block(function), torch.randn(1, 4, 8, 8))


def test_example_must_be_tensors():
    with pytest.raises(ReparamError, match="example input"):
        fuse(nn.Linear(2, 2), (1, 2))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused():
    with pytest.raises(ReparamError, match="TorchScript"):
        fuse(nn.Sequential(torch.jit.script(nn.Linear(2, 2))), torch.randn(1, 2))
