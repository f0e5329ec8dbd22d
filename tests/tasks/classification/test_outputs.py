import numpy as np
import pytest

from trickbag.tasks.classification.outputs import fit_temperature, scores, softmax, wilson_interval


def test_wilson_interval_against_published_values():
    # Newcombe (1998), "Two-sided confidence intervals for the single proportion".
    assert wilson_interval(81, 263) == pytest.approx((25.53, 36.62), abs=0.01)
    assert wilson_interval(0, 20) == pytest.approx((0, 16.11), abs=0.01)


def test_balanced_accuracy_counts_each_present_class_once():
    result = scores(np.eye(3)[[0, 0, 0, 0]], np.array([0, 0, 0, 2]))
    assert (result["top1"], result["balanced_accuracy"]) == (75, 50)


def test_top5_only_above_five_classes():
    assert "top5" not in scores(np.eye(5), np.arange(5))
    assert scores(np.tile(np.arange(6.0), (2, 1)), np.array([0, 1]))["top5"] == 50


@pytest.mark.parametrize("distortion", [0.4, 3])
def test_the_temperature_undoes_a_known_distortion(distortion):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (20_000, 4))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    assert fit_temperature(logits * distortion, labels) == pytest.approx(distortion, rel=0.03)


def test_eight_right_answers_give_a_confidence_of_nine_in_ten():
    logits = np.tile([5.0, 0], (8, 1))
    assert softmax(logits / fit_temperature(logits, np.zeros(8, int)))[0, 0] == pytest.approx(0.9, abs=1e-3)


def test_ties_go_to_the_first_class_in_top1_and_top5_alike():
    result = scores(np.zeros((10, 10)), np.arange(10))
    assert (result["top1"], result["top5"]) == (10, 50)


def test_an_output_that_is_not_a_number_is_never_right():
    logits = np.eye(6)
    logits[0], logits[1, 4] = np.nan, np.nan
    result = scores(logits, np.arange(6))
    assert [result[name] for name in ("top1", "top5", "balanced_accuracy")] == pytest.approx([400 / 6] * 3)
