"""The intervals, in simulated studies whose true effects are known."""

import numpy as np
import pytest
from scipy import stats

from trickbag.ablation.statistics import compare

STUDIES = 600


def arm(rng, difficulty, seeds, skill, seed_noise, quirk):
    """Right or wrong for each seed and image. An arm has its own quirks on images, which no seed averages out."""
    margin = skill - difficulty + quirk * rng.normal(size=len(difficulty))
    return 100.0 * (margin + rng.normal(0, seed_noise, (seeds, 1)) + rng.normal(0, 0.3, (seeds, len(margin))) > 0)


def true_score(skill, seed_noise, quirk):
    return 100 * stats.norm.cdf(skill / np.sqrt(1 + quirk**2 + seed_noise**2 + 0.3**2))


NOISES = pytest.mark.parametrize(
    ("seeds", "images", "seed_noise", "quirk"),
    [(2, 30, 0.1, 0.1), (3, 1000, 0.1, 0.0), (3, 1000, 0.02, 0.2), (5, 300, 0.05, 0.3), (10, 100, 0.0, 0.5)],
)


@NOISES
@pytest.mark.parametrize("comparisons", [1, 6])
def test_without_a_true_effect_at_most_one_study_in_twenty_calls_any(seeds, images, seed_noise, quirk, comparisons):
    rng, calls = np.random.default_rng(0), 0
    for _ in range(STUDIES):
        difficulty = rng.normal(size=images)
        base, *others = (arm(rng, difficulty, seeds, 1.2, seed_noise, quirk) for _ in range(comparisons + 1))
        calls += any(compare(other - base, comparisons).verdict != "inconclusive" for other in others)
    assert calls / STUDIES <= 0.05


@NOISES
def test_intervals_cover_the_true_effect(seeds, images, seed_noise, quirk):
    rng, covered = np.random.default_rng(1), 0
    truth = true_score(1.5, 2 * seed_noise, quirk) - true_score(1.2, seed_noise, quirk)
    for _ in range(STUDIES):
        difficulty = rng.normal(size=images)
        better = arm(rng, difficulty, seeds, 1.5, 2 * seed_noise, quirk)
        low, high = compare(better - arm(rng, difficulty, seeds, 1.2, seed_noise, quirk)).interval
        covered += low <= truth <= high
    assert covered / STUDIES >= 0.94  # 95%, less this simulation's own noise.


def test_with_seed_noise_alone_it_is_the_paired_t_interval():
    by_seed = np.array([1.0, 2.5, 0.5, 3.0])
    found = compare(np.repeat(by_seed[:, None], 100_000, axis=1), comparisons=5).interval
    assert found == pytest.approx(tuple(stats.ttest_1samp(by_seed, 0).confidence_interval(0.99)), abs=1e-4)


def test_with_image_noise_alone_it_is_the_t_interval_over_images():
    by_image = np.array([100.0] * 700 + [-100.0] * 400 + [0.0] * 8900)
    found = compare(np.tile(by_image, (3, 1)))
    assert found.interval == pytest.approx(tuple(stats.ttest_1samp(by_image, 0).confidence_interval()), abs=2e-3)
    assert (found.verdict, found.to_settle(), compare(-np.tile(by_image, (3, 1))).verdict) == ("helps", None, "hurts")


def test_copies_within_a_group_are_no_more_evidence():
    by_patient = np.tile([100.0, 100, 100, -100, 0, 0, 0, 0, 0, 0], (3, 1))
    table, groups = np.repeat(by_patient, 50, axis=1), [str(n // 50) for n in range(500)]
    assert (compare(table).verdict, compare(table, groups=groups).verdict) == ("helps", "inconclusive")
    assert compare(table, groups=groups).interval == pytest.approx(compare(by_patient, images=500).interval)


def test_the_advice_asks_for_seeds_or_for_images_as_the_noise_lies():
    noisy_seeds = np.repeat([[0.0], [1.0], [2.0]], 10_000, axis=1)
    # A paired t test of an effect of one deviation needs 10 pairs for a power of 80%.
    assert compare(noisy_seeds).to_settle() == "About 10 seeds would settle a change of 1.0 points."
    few_images = np.tile([100.0] * 6 + [-100.0] * 4 + [0.0] * 90, (3, 1))
    assert "a change as small as 0.5 points" in compare(np.zeros((2, 40))).to_settle()
    assert "and 5,000 validation images" in compare(few_images).to_settle()
