"""From the runs' results to each comparison's effect, and to the best recipe."""

from contextlib import suppress
from functools import partial
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..recipe import OPTIONS, flag
from ..recipe.options import MACHINE, spell
from .arms import Arm, ArmFactory, followers
from .design import Design
from .runner import Result
from .statistics import compare

Results = dict[str, list[Result]]  # For each arm, one a seed.


class Winners(NamedTuple):
    together: Arm  # All the study's gains.
    largest: Arm  # The best of them alone.
    score_to_beat: float  # What `together` must reach to be believed.


def effects(design: Design, results: Results) -> list[dict[str, Any]]:
    scored = next((result for runs in results.values() for result in runs if result.metrics), None)
    if not (scored and scored.metrics and scored.samples):
        raise InputError("Every run of the study diverged. Start a new one with a lower --lr.")
    nothing = [0.0] * len(scored.samples)

    def table(key: str) -> np.ndarray:
        samples = np.array([result.samples or nothing for result in results[key]])
        # Jackknife samples average to the score only nearly.
        return samples - samples.mean(1, keepdims=True) + np.array(scores(key))[:, None]

    scores = partial(_scores, design, results)

    def seconds(key: str) -> float:
        return median([result.seconds_alone for result in results[key] if result.metrics] or [results[key][0].seconds])

    found = []
    for pair in design.pairs:
        gains = design.sign * (table(pair.on) - table(pair.off))
        change = compare(gains, len(design.pairs), scored.groups, scored.metrics["images"])
        effect = {"name": pair.name, "delta": change.delta, "low": change.interval[0], "high": change.interval[1]}
        effect |= {"verdict": change.verdict, "seconds": seconds(pair.on) - seconds(pair.off)}
        for side, key, other in (("with", pair.on, pair.off), ("without", pair.off, pair.on)):
            effect[side] = " ".join(what_differs(design.arms[key], design.arms[other]))
            effect |= {f"score_{side}": fmean(scores(key)), f"scores_{side}": scores(key)}
            effect[f"seconds_{side}"] = seconds(key)
        diverged = sum(not result.metrics for key in {pair.on, pair.off} for result in results[key])
        found.append(effect | {"diverged": diverged, "to_settle": change.to_settle(), "paper": pair.paper})
    return found


def _scores(design: Design, results: Results, key: str) -> list[float]:
    """A run that diverged scores 0 or, where lower is better, as the study's worst run."""
    worst = 0.0 if design.sign > 0 else max(result.score(design.metric) for runs in results.values() for result in runs)
    return [result.score(design.metric) if result.metrics else worst for result in results[key]]


def what_differs(arm: Arm, other: Arm) -> list[str]:
    """The options of `arm` that `other` does not share, less those that merely follow and change no result."""
    asked = arm.changes.keys() | other.changes.keys()
    names = [name for name in OPTIONS if arm.values.get(name) != other.values.get(name)]
    shown = [name for name in names if name in asked or (OPTIONS[name].group != MACHINE and name in arm.values)]
    spelt = [spell(name, arm.values[name]) if name in arm.values else f"no {flag(name)}" for name in shown]
    if bool(arm.teacher) != bool(other.teacher):
        spelt.append("--teacher (the study's)" if arm.teacher else "no --teacher")
    return spelt


def winners(design: Design, results: Results, found: list[dict[str, Any]], factory: ArmFactory) -> Winners:
    """A gain is one that was shown; of a ladder, or of values beside which the base did not run, it is the best arm."""
    means = {key: design.sign * fmean(_scores(design, results, key)) for key in results}
    base = next((key for key, arm in design.arms.items() if arm.values == design.base and not arm.teacher), None)
    verdicts = {pair: effect["verdict"] for pair, effect in zip(design.pairs, found, strict=True)}
    bests = []  # Of each factor.
    for factor in dict.fromkeys(pair.factor for pair in design.pairs):
        pairs = [pair for pair in design.pairs if pair.factor == factor]
        if base and factor != "ladder":
            settled = [pair for pair in pairs if verdicts[pair] != "inconclusive"]
            candidates = [base, *(pair.on if verdicts[pair] == "helps" else pair.off for pair in settled)]
        else:
            candidates = [key for pair in pairs for key in (pair.off, pair.on)]
        bests.append(max(candidates, key=means.__getitem__))
    first, *others = bests = sorted(bests, key=means.__getitem__, reverse=True)
    together = design.arms[first]
    for key in others:
        ours, theirs = together.changes, design.arms[key].changes
        # A rate that won with one optimiser says nothing of another.
        if theirs and not (followers(ours) & theirs.keys() or followers(theirs) & ours.keys()):
            with suppress(InputError):  # Two gains that cannot apply together: the larger stays.
                together = factory.arm(theirs | ours)
    return Winners(together, design.arms[first], design.sign * means[base or bests[-1]])
