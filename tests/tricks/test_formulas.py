"""The tricks that are formulas, against values worked out by hand."""

import math

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

from trickbag import tricks
from trickbag.tricks.head_fit import leave_one_out


def rates(steps, **options):
    return [tricks.learning_rate(i / steps, (i + 1) / steps, **options) for i in range(steps)]


def test_linear_scaling():
    assert tricks.linear_scaling(0.1, 1024) == pytest.approx(0.4)


def test_warmup_then_cosine():
    root_half = math.sqrt(0.5)
    expected = [0.1, 0.2, 0.3, 0.4, 0.4, 0.2 + 0.2 * root_half, 0.2, 0.2 - 0.2 * root_half]
    assert rates(8, peak=0.4, warmup_length=0.5) == pytest.approx(expected)


def test_step_decay_falls_tenfold_at_epochs_30_60_and_90_counting_the_warmup():
    found = rates(120, peak=1, warmup_length=5 / 120, schedule="step")
    assert [found[i] for i in (29, 30, 59, 60, 90, 119)] == pytest.approx([1, 0.1, 0.1, 0.01, 0.001, 0.001])


@pytest.mark.parametrize("schedule", ["cosine", "linear", "step", "constant"])
@pytest.mark.parametrize(("steps", "warmup_steps"), [(1, 0), (1, 1), (2, 1), (7, 3), (50, 5)])
def test_the_rate_is_positive_and_never_rises_after_warmup(schedule, steps, warmup_steps):
    found = rates(steps, peak=1, warmup_length=warmup_steps / steps, schedule=schedule)
    assert min(found) > 0
    after = found[max(0, warmup_steps - 1) :]
    assert after == sorted(after, reverse=True)


def test_label_smoothing_spreads_eps_over_the_other_classes():
    targets = tricks.smooth_labels(torch.tensor([2]), 5, 0.1)
    assert targets[0].tolist() == pytest.approx([0.025, 0.025, 0.9, 0.025, 0.025])


@pytest.mark.parametrize(("classes", "gap"), [(1000, 9.10398), (10, 4.39445)])
def test_the_smoothed_loss_is_least_at_the_papers_logit_gap(classes, gap):
    logits = torch.zeros(1, classes)
    logits[0, 0] = gap
    loss = F.cross_entropy(logits.requires_grad_(), tricks.smooth_labels(torch.tensor([0]), classes, 0.1))
    assert torch.autograd.grad(loss, logits)[0].abs().max() < 1e-5


def test_distillation_value():
    # At T = 2 the student's odds of 9:1 become 3:1, and the teacher's are even.
    logits, teacher = torch.tensor([[math.log(9), 0.0]]), torch.zeros(1, 2)
    expected = -math.log(0.9) + 4 * (0.5 * math.log(0.5 / 0.75) + 0.5 * math.log(0.5 / 0.25))
    assert tricks.distillation_loss(logits, teacher, torch.tensor([0]), 2).item() == pytest.approx(expected)


def test_distillation_has_the_gradient_of_the_papers_cross_entropy():
    torch.manual_seed(0)
    logits, teacher, targets = torch.randn(3, 4, 5, dtype=torch.float64)
    logits, targets = logits.clone().requires_grad_(), targets.softmax(1)
    papers = -(targets * logits.log_softmax(1)).sum(1) - 400 * (
        (teacher / 20).softmax(1) * (logits / 20).log_softmax(1)
    ).sum(1)
    ours = tricks.distillation_loss(logits, teacher, targets, 20)
    torch.testing.assert_close(torch.autograd.grad(ours, logits), torch.autograd.grad(papers.mean(), logits))


def test_dropout_drops_with_probability_p_and_keeps_the_mean():
    dropped = tricks.dropout(torch.ones(200, 200), 0.2, rng=np.random.default_rng(0))
    assert dropped.unique().tolist() == [0, 1.25]
    assert (dropped == 0).float().mean() == pytest.approx(0.2, abs=0.01)


def test_ema_update():
    average = [torch.tensor([1.0])]
    tricks.ema_update(average, [torch.tensor([3.0])], 0.9)
    assert average[0].item() == pytest.approx(1.2)


@pytest.mark.parametrize("steps", [200, 2000])
def test_the_average_follows_the_runs_length_and_covers_buffers(steps):
    norm = nn.BatchNorm1d(1)
    average = tricks.WeightAverage(norm)
    for step in range(1, steps + 1):
        norm.weight.data.fill_(step / steps)
        norm.running_mean.fill_(step / steps)
        average.update()
    average.apply()
    # Step t counts for t^19, so the mean of a ramp is 20/21.
    assert [norm.weight.item(), norm.running_mean.item()] == pytest.approx([20 / 21] * 2, abs=0.003)
    average.apply()
    assert norm.weight.item() == 1


def test_no_bias_decay_goes_by_rank_and_not_by_name():
    model = nn.ModuleDict({"bias": nn.Conv2d(1, 2, 3), "weighty": nn.SyncBatchNorm(2), "bn": nn.Linear(2, 3)})
    decayed, spared = tricks.no_bias_decay(model, 1e-4)
    assert (decayed["weight_decay"], spared["weight_decay"]) == (1e-4, 0)
    assert [tuple(p.shape) for p in decayed["params"]] == [(2, 1, 3, 3), (3, 2)]
    assert [tuple(p.shape) for p in spared["params"]] == [(2,), (2,), (2,), (3,)]


@pytest.mark.parametrize(
    "make", [torchvision.models.resnet18, lambda: timm.create_model("resnet18", zero_init_last=False)]
)
def test_zero_gamma_makes_blocks_the_identity_and_spares_the_shortcut(make):
    model = make().eval()
    assert tricks.zero_gamma(model) == 8
    x = torch.rand(1, 64, 4, 4)
    assert torch.equal(model.layer1(x), x)
    assert model.layer2[0].downsample[1].weight.eq(1).all()


def test_xavier_bound():
    layer = nn.Linear(200, 400)
    tricks.xavier_init(layer)
    assert 0.099 < layer.weight.abs().max() <= 0.1
    assert not layer.bias.any()


def test_lars_step():
    weight = nn.Parameter(torch.tensor([[3.0, 4.0]]))
    weight.grad = torch.tensor([[0.0, 2.0]])
    tricks.Lars([weight], lr=10, momentum=0.9, weight_decay=0.1).step()
    # The trust ratio is 0.001 * 5 / (2 + 0.5), and the decayed gradient (0.3, 2.4).
    assert weight[0].tolist() == pytest.approx([3 - 0.02 * 0.3, 4 - 0.02 * 2.4])


@pytest.mark.parametrize("shape", [(8, 30), (30, 8), (16, 16)])
def test_orthogonalize_applies_the_quintic_to_each_singular_value(shape):
    torch.manual_seed(0)
    matrix = torch.randn(shape)
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(tricks.orthogonalize(matrix).double(), left * values @ right, atol=2e-3, rtol=0)


def test_orthogonalize_is_stable_at_low_rank():
    torch.manual_seed(0)
    assert torch.linalg.matrix_norm(tricks.orthogonalize(torch.randn(256, 1) @ torch.randn(1, 600)), 2) < 1.3


def test_muon_matches_pytorchs_on_a_flattened_kernel():
    torch.manual_seed(0)
    kernel = nn.Parameter(torch.randn(8, 4, 3, 3).contiguous(memory_format=torch.channels_last))
    matrix = nn.Parameter(kernel.detach().flatten(1).clone())
    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    optimizers = (
        tricks.Muon([kernel], **settings),
        torch.optim.Muon([matrix], adjust_lr_fn="match_rms_adamw", **settings),
    )
    for _ in range(3):
        kernel.grad = torch.randn_like(kernel)
        matrix.grad = kernel.grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(kernel.flatten(1), matrix, atol=0.005, rtol=0)  # PyTorch's runs in bfloat16.


def shaken(**modes):
    """Each image's forward and backward coefficient."""
    torch.manual_seed(0)
    first, second = torch.ones(500, 2, requires_grad=True), torch.zeros(500, 2, requires_grad=True)
    output = tricks.shake_shake(first, second, **modes)
    output.sum().backward()
    torch.testing.assert_close(first.grad + second.grad, torch.ones(500, 2))
    assert torch.equal(output[:, 0], output[:, 1])
    return output[:, 0].detach().numpy(), first.grad[:, 0].numpy()


def test_shake_shake_draws_the_backward_coefficient_apart():
    alpha, beta = shaken()
    assert [alpha.std(), beta.std()] == pytest.approx([12**-0.5] * 2, abs=0.02)
    assert abs(np.corrcoef(alpha, beta)[0, 1]) < 0.15


def test_shake_shake_modes():
    assert shaken(forward="even")[0] == pytest.approx(0.5)
    assert shaken(backward="even")[1] == pytest.approx(0.5)
    alpha, beta = shaken(backward="keep")
    assert alpha == pytest.approx(beta)
    alpha, beta = shaken(level="batch")
    assert (len(set(alpha)), len(set(beta))) == (1, 1)
    assert alpha[0] != beta[0]
    assert np.array(shaken(training=False)) == pytest.approx(0.5)


def test_balanced_weights():
    labels = np.array([0, 0, 0, 0, 1])
    assert tricks.balanced_weights(labels, 1) == pytest.approx([0.625] * 4 + [2.5])
    assert tricks.balanced_weights(labels, 0.5) == pytest.approx([5 / 6] * 4 + [5 / 3])


def test_progressive_size():
    sizes = [tricks.progressive_size(done, (128, 64), 0.5) for done in (0, 0.19, 0.2, 0.5, 0.79, 0.8)]
    assert sizes == [(64, 32), (64, 32), (80, 40), (96, 48), (112, 56), (128, 64)]


def test_fit_head_finds_the_true_odds():
    # One feature: at 10 a fifth of the images are of class 1, at 14 four fifths.
    features = torch.tensor([10.0] * 5 + [14.0] * 5)[:, None]
    targets = F.one_hot(torch.tensor([0, 0, 0, 0, 1, 0, 1, 1, 1, 1])).float()
    weight, bias = tricks.fit_head(features, targets, ridge=0)
    assert F.linear(features, weight, bias).softmax(1)[[0, -1], 1].tolist() == pytest.approx([0.2, 0.8], abs=1e-3)


@pytest.mark.parametrize(("name", "last"), [("test_resnet", "layer2"), ("test_convnext", "stages.1")])
def test_split_after_chains_to_the_model_and_leaves_it_whole(name, last):
    model, x = timm.create_model(name).eval(), torch.randn(1, 3, 32, 32)
    expected = model(x)
    front, back = tricks.split_after(model, last)
    assert front(x).shape[-1] == 4
    assert torch.equal(back(front(x)), expected)
    assert torch.equal(model(x), expected)


def test_freezing_a_transformers_first_block_stops_the_gradient_there():
    model = timm.create_model("test_vit")
    tricks.freeze(model, "blocks.0")
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert not [name for name in trained if name.startswith(("cls_token", "pos_embed", "patch_embed", "blocks.0."))]
    assert {"blocks.1.attn.qkv.weight", "head.weight"} <= trained


def test_whitened_outputs_are_uncorrelated_at_unit_variance_in_opposite_pairs():
    torch.manual_seed(0)
    images, conv = torch.randn(50, 3, 16, 16).cumsum(1).cumsum(2), nn.Conv2d(3, 8, 2, 2, bias=False)
    tricks.whiten(conv, images)
    outputs = conv(images).movedim(1, 0).flatten(1)
    expected = torch.kron(torch.tensor([[1.0, -1], [-1, 1]]), torch.eye(4))
    torch.testing.assert_close(outputs @ outputs.T / outputs.shape[1], expected, atol=1e-3, rtol=0)
    assert not conv.weight.requires_grad


def test_leave_one_out_equals_refitting_without_each_image():
    torch.manual_seed(0)
    labels = torch.arange(30) % 3
    features = torch.randn(30, 40) + torch.eye(3, 40)[labels] * 2
    features /= features.square().sum(1).mean().sqrt()
    found = leave_one_out(features @ features.T, labels * 7)
    rows, targets, guesses = torch.cat([features, torch.ones(30, 1)], dim=1), torch.eye(3)[labels], []
    for left_out in range(30):
        others = torch.arange(30) != left_out
        normal = rows[others].T @ rows[others] + found.ridge * torch.eye(41)
        guesses.append((rows[left_out] @ torch.linalg.solve(normal, rows[others].T @ targets[others])).argmax())
    right = torch.stack(guesses) == labels
    assert 40 < found.top1 == pytest.approx(100 * right.float().mean().item())
    assert found.errors[right].mean() < 0.5 < found.errors[~right].min()
