"""Random graphs of branches, with non-linear steps, writes and shared outputs among them."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reparam.fusion_kit import Net, fused_exactly
from torch import nn
from torch.nn import functional as F

C = 4


@st.composite
def convs(draw, stride=1):
    kernel = draw(st.tuples(*[st.sampled_from([1, 1, 3, 5])] * 2))
    dilation = draw(st.sampled_from([1, 1, 2]))
    options = {
        "padding": tuple(side // 2 * dilation for side in kernel),
        "groups": draw(st.sampled_from([1, 2, C])),
        "bias": draw(st.booleans()),
        "padding_mode": draw(st.sampled_from(["zeros"] * 4 + ["reflect", "replicate", "circular"])),
    }
    return lambda: nn.Conv2d(C, C, kernel, stride, dilation=dilation, **options)


def clear_channel(x, _):
    x[:, 0] = 1
    return x


FUNCTIONS = [
    torch.add,
    torch.add,
    torch.sub,
    torch.mul,
    lambda x, y: x.add_(y),
    lambda x, y: torch.add(x, y, alpha=-2),
    lambda x, y: x + y.mean((2, 3), keepdim=True),
    lambda x, y: x.reshape(y.shape[0], C, -1).reshape(y.shape),
    lambda x, _: 0.5 - x / 2,
    lambda x, _: x * torch.arange(C).view(C, 1, 1).to(x),
    lambda x, _: x.clone(),
    lambda x, y: sum([x, y.contiguous()]),
    lambda x, _: x.tanh(),
    lambda x, _: F.relu(x, inplace=True),
    lambda x, _: F.pad(x[..., 1:, :-1], (1, 0, 0, 1)),
    lambda x, _: F.avg_pool2d(x, 3, 1, 1),
    lambda x, _: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    clear_channel,
]
MODULES = st.one_of(convs(), st.just(lambda: nn.BatchNorm2d(C, eps=1e-3)))
BACK = st.sampled_from([1, 1, 1, 2, 2, 3, 4, 99])  # how far back a step finds an argument; 99 is the input
STEPS = st.lists(st.tuples(MODULES | st.sampled_from(range(len(FUNCTIONS))), BACK, BACK), min_size=2, max_size=14)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(STEPS, st.lists(convs(stride=2), max_size=2), st.lists(BACK, max_size=2))
def test_fused_output_matches(steps, heads, extra_outputs):
    torch.manual_seed(0)

    def forward(model, x):
        values = [x]
        for (step, *back), module in zip(steps, model.steps, strict=True):
            first, second = (values[-min(distance, len(values))] for distance in back)
            values.append(FUNCTIONS[step](first, second) if isinstance(step, int) else module(first))
        last = sum(head(values[-1]) for head in model.heads) if heads else values[-1]
        return [last, *(values[-min(distance, len(values))] for distance in extra_outputs)]

    modules = nn.ModuleList(nn.Identity() if isinstance(step, int) else step() for step, *_ in steps)
    model = Net(forward, steps=modules, heads=nn.ModuleList(head() for head in heads))
    fused_exactly(model, (1, C, 6, 6), (2, C, 5, 9))
