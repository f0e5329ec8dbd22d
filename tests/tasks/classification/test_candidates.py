"""How a candidate spends an allowance, on described data."""

import math

import pytest

from trickbag.models.structure import Cost
from trickbag.planning.survey import Survey
from trickbag.tasks.classification.candidates import NETWORKS, Allowance

DINOV2 = NETWORKS[0]
EQUAL_STAGES = Cost(6, 0, list(range(7)), [], [])


def planned(passes_an_image, images=3000, shape=(300, 400)):
    data = Survey("classify", images, images // 4, ["a", "b"], 1.0, shape, [], False)
    allowance = Allowance(passes_an_image * images, data, is_timed=True)
    size = allowance.largest(DINOV2, allowance.sizes(DINOV2), tuning=1)
    return size and allowance.options(DINOV2, size, 6, EQUAL_STAGES, None)


def test_more_time_buys_pixels_and_then_trained_stages_and_augmentation():
    plans = [planned(2**n) for n in range(11)]
    assert [plan["size"] for plan in plans] == sorted(plan["size"] for plan in plans)
    assert (plans[0]["size"] < (128, 128), plans[0]["freeze"]) == (True, 5)
    assert (plans[-1]["size"], plans[-1]["freeze"], plans[-1]["epochs"] >= 8) == ((448, 448), 0, True)


@pytest.mark.parametrize("passes", [3, 10, 40, 200])
def test_a_plan_uses_most_of_its_allowance_and_no_more(passes):
    plan = planned(passes)
    steps = plan["epochs"] * DINOV2.step * (6 - plan["freeze"]) / 6
    assert 0.7 * passes < DINOV2.cost_at(plan["size"]) * (1 + 1 / 4 + steps) <= passes


def test_many_images_in_little_time_keep_the_size_and_lose_images():
    plan = planned(0.3, images=50_000)
    assert (plan["size"], plan["freeze"], plan["cached_images"] < 25_000) == ((112, 112), 6, True)
    assert planned(0.05) is None


def test_few_images_train_only_the_last_stage_and_long_ones_keep_their_shape():
    plan = planned(500, images=50, shape=(100, 400))
    assert plan["freeze"] == 5
    assert plan["size"][1] / plan["size"][0] == pytest.approx(4, rel=0.1)
    assert math.gcd(*plan["size"]) % 16 == 0


def test_no_size_is_so_large_that_its_features_would_not_fit():
    data = Survey("classify", 10_000, 0, ["a", "b"], 1.0, (900, 900), [], False)
    allowance = Allowance(1e9, data, is_timed=True)
    tokens_of_160 = 10_000 * 100 * 384
    assert [allowance.sizes(DINOV2, max_cached=values)[-1][0] for values in (1, tokens_of_160, 1e12)] == [128, 160, 448]


def test_large_images_come_in_smaller_batches_on_a_cpu():
    assert [planned(passes).get("batch_size") for passes in (4, 1000)] == [None, 8]


def test_with_few_images_the_time_that_a_cut_saves_is_worth_little():
    data = Survey("classify", 50, 1000, ["a", "b"], 1.0, (200, 200), [], False)
    allowance = Allowance(1450, data, is_timed=True, tried_images=50)
    assert allowance.error_factor(DINOV2, (128, 128), 5 / 6) > 0.9 * allowance.error_factor(DINOV2, (128, 128))
