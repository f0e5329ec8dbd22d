"""The planner's rules, on described data: nothing is read, downloaded or trained."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

from trickbag.models import create_model
from trickbag.planning.budget import Budget
from trickbag.planning.network import settle_network
from trickbag.planning.start import Start
from trickbag.planning.survey import Survey
from trickbag.recipe import Draft, Request
from trickbag.tasks.classification import defaults


@pytest.fixture(autouse=True)
def _build_each_network_once(monkeypatch):
    monkeypatch.setattr(defaults, "create_model", built)


built = cache(create_model)


def drafted(options):
    return Draft(Request.parse(options))


def budget(images=3000, shape=(300, 400), work=None, gpu=False):
    return Budget(Survey("classify", images, images // 4, ["a", "b"], 1.0, shape, [], False), gpu, work)


def fine_tuning(budget, fragile=False, **options):
    draft = drafted(options | {"time": budget.work and 60})
    draft.suggest(model=defaults.pretrained_model(draft, budget))
    defaults.suggest_size(draft, draft.model, budget)
    defaults.suggest_fine_tuning(draft, budget, budget.cost(built(draft.model), draft.size), fragile)
    return draft.recipe()


def test_more_time_never_freezes_more_of_a_network_and_ends_in_augmentation():
    plans = [fine_tuning(budget(work=3e12 * 3**n), model="resnet18", size=128) for n in range(5)]
    assert [plan.freeze for plan in plans] == sorted((plan.freeze for plan in plans), reverse=True)
    assert (plans[0].freeze, plans[0].crop, plans[-1].freeze, plans[-1].crop) == (5, False, 0, True)


def test_a_hurry_gets_the_small_network_and_leisure_the_full_size():
    hurried, leisurely = (fine_tuning(budget(work=work)) for work in (2e12, 1e15))
    assert hurried.model.startswith("mobilenet")
    assert (leisurely.model[:8], leisurely.size) == ("convnext", (224, 224))


@pytest.mark.parametrize(("images", "epochs", "frozen"), [(160, 2, 5), (160, None, 3), (160, 60, 0), (1000, None, 0)])
def test_batch_norm_networks_keep_their_stages_when_few_images_are_shown(images, epochs, frozen):
    plan = fine_tuning(budget(images, gpu=True), fragile=True, model="resnet18", epochs=epochs)
    assert plan.freeze == frozen


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "test_efficientnet", "test_resnet"])
def test_a_new_head_starts_with_small_logits(name):
    state = create_model(name).state_dict()
    draft = drafted({"size": 32})
    model = settle_network(draft, name, Start(Path("weights"), state, None, None), ["a", "b"])[0].model
    features = torch.randn(500, model.get_classifier().in_features)
    assert model.get_classifier()(features).std() < 1


@pytest.mark.parametrize(
    ("images", "passes", "model"), [(2000, 4000, "mobile"), (2000, 6000, "convne"), (200, 2000, "mobile")]
)
def test_the_large_network_is_chosen_only_with_time_to_spare(images, passes, model):
    """A plan that barely fits is refused as soon as the machine proves a little slower."""
    a_pass = budget(work=1).cost(built("convnext_tiny.in12k_ft_in1k"), (96, 96)).multiply_adds
    assert fine_tuning(budget(images, work=passes * a_pass)).model.startswith(model)


def test_tiny_images_are_enlarged_only_as_far_as_the_budget_allows():
    sizes = [fine_tuning(budget(images, (32, 32))).size for images in (500, 5000, 50_000)]
    assert sizes == [(160, 160), (96, 96), (64, 64)]


def test_a_gpu_trains_the_whole_network():
    assert fine_tuning(budget(gpu=True)).freeze == 0


@pytest.mark.parametrize(
    ("shape", "pretrained", "size"),
    [
        ((28, 28), False, (28, 28)),
        ((28, 28), True, (160, 160)),
        ((3000, 4000), False, (96, 96)),
        ((100, 400), False, (48, 192)),
    ],
)
def test_the_size_fits_the_images(shape, pretrained, size):
    draft = drafted({"pretrained": pretrained})
    defaults.suggest_size(draft, "resnet18", budget(shape=shape))
    assert draft.size == size


def test_more_time_gets_a_wider_network_from_scratch():
    draft = drafted({"size": 96, "time": 60})
    widths = [int(defaults.scratch_model(draft, budget(work=work))[6:]) for work in (1e11, 1e13, 1e15)]
    assert widths[0] < widths[1] < widths[2]


@pytest.mark.parametrize(("name", "optimizer"), [("sprint64", "muon"), ("resnet18", "muon"), ("repvgg_a0", "adamw")])
def test_muon_unless_it_would_outlast_the_step(name, optimizer):
    draft, data = drafted({"size": 96, "batch_size": 64}), budget()
    defaults.suggest_scratch(draft, data, built(name), data.cost(built(name), (96, 96)))
    assert draft.optimizer == optimizer


def test_a_faster_kernel_does_not_move_the_middle_of_a_network():
    """Winograd brings ResNet-18's layers 2 to 4 down to about half of its time, though they are most of its work."""
    timed = replace(budget(work=1e13), winograd=True)
    untimed = fine_tuning(budget(), model="resnet18", size=160)
    assert fine_tuning(timed, model="resnet18", size=160).freeze == untimed.freeze == 3


@pytest.mark.parametrize(
    ("options", "augmented"),
    [({"epochs": 30}, True), ({"epochs": 8}, False), ({"epochs": 30, "flip": True, "crop": True}, False)],
)
def test_many_epochs_from_scratch_get_trivial_augment_only_behind_the_auxiliary_head(options, augmented):
    draft, data = drafted({"size": 96} | options), budget()
    defaults.suggest_scratch(draft, data, built("sprint16"), data.cost(built("sprint16"), (96, 96)))
    assert draft.trivial_augment == augmented
