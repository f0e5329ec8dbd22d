"""Choose the network, its size and its depth by trials on the training images.

A trial runs a frozen network over a few hundred images, and scores a linear head on its features by leave-one-out.
The winner's trial is the start of the run's first pass.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ...console import note, quiet
from ...data.dataset import Dataset, Split, read_split
from ...errors import InputError
from ...models import create_model, traits
from ...models.multi_depth import MultiDepth
from ...models.packed import has_int8
from ...models.spec import ModelSpec
from ...models.structure import Cost, measure
from ...planning.budget import GPU_SPEED
from ...planning.constraints import settle_machine
from ...planning.measurements import seconds_to_decode
from ...recipe import Draft, Recipe
from ...training.setup import FeatureCache, Trials
from .batches import LabelBatches
from .candidates import MUCH_TUNING, NETWORKS, REFERENCE_SIZE, SOME_TUNING, Allowance, Network, Size
from .defaults import CHANGE_PIXELS
from .features import first_pass
from .head import weigh_features
from .passes import TRIAL_IMAGES, class_by_class, seconds_an_image

_T = TypeVar("_T")

# Whoever sets one of these has a network in mind, or at least a convolutional one.
_OF_A_GIVEN_NETWORK = ("model", "weights", "depth", "freeze", "lr", "optimizer", "pace")
_MUST_BE = {"pretrained": True, "fit_head": True, "reparam": "none", "small_stem": False, "start_size": 1.0}
_SHARE_FOR_TRIALS = 0.1
_MIN_GAIN = 0.002  # Less than one of a trial's images.
_PASSES_TO_LOAD = 250  # To build a network for a trial and to score it, in the units of `Allowance`.
_SET_UP_SECONDS = 1.2
# Without --time, in the units of `Allowance`, for a CPU.
_PASSES_AN_IMAGE, _MIN_IMAGES, _MANY_IMAGES, _MAX_COST = 5.3, 400, 5000, 3.6
_USUAL_SECONDS_A_PASS, _USUAL_SECONDS_A_MEGAPIXEL = 0.0035, 0.003


@dataclass(frozen=True)
class Trial:
    network: Network
    size: Size
    depth: int
    errors: Tensor  # For each image.
    top1: float
    cost: Cost
    features: FeatureCache

    @property
    def share(self) -> float:
        return self.cost.before_stage[self.depth] / self.cost.multiply_adds

    def __str__(self) -> str:
        size = f"{self.size[0]}" + f"x{self.size[1]}" * (self.size[0] != self.size[1])
        cut = f", cut after {self.depth} of {self.network.stages} stages" * (self.depth < self.network.stages)
        return f"{self.network.name.partition('.')[0]} at {size} px{cut}"


def search(trials: Trials) -> dict[str, Any]:
    draft = Draft(trials.request)
    is_open = all(draft.values.get(name) is None for name in _OF_A_GIVEN_NETWORK)
    if not is_open or any(draft.values.get(name, value) != value for name, value in _MUST_BE.items()):
        return {}
    sides = draft.values.get("size", ())
    networks = [each for each in NETWORKS if not any(side % each.multiple or side < 32 for side in sides)]
    return _Search(trials, draft, networks).run() if networks else {}


class _Search:
    def __init__(self, trials: Trials, draft: Draft, networks: list[Network]) -> None:
        self.trials, self.draft, self.networks = trials, draft, networks
        self.hardware, self.survey, self.deadline = trials.hardware, trials.survey, trials.deadline
        self.int8 = has_int8() and not self.hardware.is_gpu and "precision" not in draft
        settle_machine(draft, self.hardware)
        self.models: dict[Network, MultiDepth] = {}
        self.missing: dict[Network, str] = {}
        self.seconds_a_pass = _USUAL_SECONDS_A_PASS / (GPU_SPEED if self.hardware.is_gpu else 1)
        megapixels = (self.survey.images + self.survey.scored_images * bool(self.deadline)) * self.survey.side**2 / 1e6
        self.decoding = megapixels * _USUAL_SECONDS_A_MEGAPIXEL / (GPU_SPEED if self.hardware.is_gpu else 1)
        self.decoded: Size | None = None
        self.tried_images = 0

    def run(self) -> dict[str, Any]:
        if self.deadline:
            self._measure_speed()
        network, size = self._first_choice()
        first = self._options(network, size, network.stages, measure(self.models[network], size))
        planned, data, _ = self.trials.plan_and_load(first)
        self.decoded, sample = size, self._sample(data)
        self.survey = replace(self.survey, images=len(data.train))  # Copies of scored images are gone now.
        tried = self._try(network, size, planned.recipe, data, sample)
        self.tried_images, for_trials = len(sample), _SHARE_FOR_TRIALS * self._allowance(size).passes
        for network, size in self._challengers(tried[0], tried[-1]):
            needed = len(sample) * network.cost_at(size) + _PASSES_TO_LOAD * network.cost**0.5
            if needed <= for_trials and self._model(network):
                for_trials -= needed
                tried += self._try(network, size, planned.recipe, data, sample)
        best = self._best(tried)
        self.trials.datasets.features = best.features
        return self._options(best.network, best.size, best.depth, best.cost)

    def _agreed(self, value: _T) -> _T:
        return self.hardware.world.all_gather(value)[0]

    def _model(self, network: Network) -> MultiDepth | None:
        """None if its weights cannot be had."""
        if network not in self.models and network not in self.missing:
            failure = None
            try:
                model = MultiDepth(create_model(network.name, 2, pretrained=True), network.stages, 2)
            except InputError as error:
                failure = str(error)
            if failures := list(filter(None, self.hardware.world.all_gather(failure))):
                self.missing[network] = failures[0]
            else:
                self.models[network] = self.hardware.place(model)
        return self.models.get(network)

    def _available(self) -> Iterator[tuple[Network, MultiDepth]]:
        found = ((network, model) for network in self.networks if (model := self._model(network)))
        if not (first := next(found, None)):
            raise InputError(self.missing[self.networks[0]])
        yield first
        yield from found

    def _measure_speed(self) -> None:
        network, model = next(self._available())
        recipe = replace(self.draft.recipe(), size=REFERENCE_SIZE, int8_features=self.int8)
        seconds = seconds_an_image(model, recipe, self.hardware) / network.cost
        self.seconds_a_pass, self.decoding = self._agreed((seconds, seconds_to_decode(self.survey)))

    def _allowance(self, size: Size | None) -> Allowance:
        """For a run at `size`, for which the images may have to be decoded first."""
        images, gpu = self.survey.images, self.hardware.is_gpu
        decoding = self.decoding * (size is None or size != self.decoded)
        if self.deadline:
            left = self._agreed(self.deadline.left())
            left -= min(_SET_UP_SECONDS, left / 2)
            seconds = left - decoding if self.decoded else max(left - decoding, left / 2)  # The cache may be warm.
            ranks = self.hardware.world.size
            return Allowance(seconds / self.seconds_a_pass, self.survey, True, ranks, gpu, self.tried_images)
        passes = _PASSES_AN_IMAGE * max(images, _MIN_IMAGES) * min(1, _MANY_IMAGES / images) ** 0.5
        passes = passes * (GPU_SPEED if gpu else 1) - decoding * bool(self.decoded) / self.seconds_a_pass
        return Allowance(passes, self.survey, False, gpu=gpu)

    def _size(self, network: Network, tuning: float) -> Size | None:
        """The largest that leaves time to train a third of the network for `tuning` epochs."""
        allowance, draft = self._allowance(self.decoded), self.draft
        max_cost = math.inf if self.deadline or self.hardware.is_gpu else _MAX_COST
        values = self.hardware.activation_memory / 3 / (4 if draft.precision == "float32" else 2)
        sizes = [draft.size] if "size" in draft else allowance.sizes(network, max_cost, values)
        varies = any(getattr(draft, name) for name in (*CHANGE_PIXELS, "teacher", "flip", "alternate_flips"))
        least = MUCH_TUNING if varies or draft.values.get("cache_features") is False else 0
        return allowance.largest(network, sizes, max(tuning, least, draft.values.get("epochs", 0) / 2))

    def _first_choice(self) -> tuple[Network, Size]:
        """If nothing fits, the cheapest. The run is then refused as soon as that is sure."""
        tuning = MUCH_TUNING if self.survey.is_small else SOME_TUNING
        for network, _ in self._available():
            if size := self._size(network, tuning) or self._size(network, 0):
                return network, size
            if network.cost < 1 or ("size" in self.draft and not self.deadline):
                break
        network = min(self.models, key=lambda each: each.cost)
        return network, self.draft.values.get("size") or self._allowance(None).sizes(network)[0]

    def _challengers(self, first: Trial, its_half: Trial) -> Iterator[tuple[Network, Size]]:
        """Pictures that need a network's later stages tend to gain from pixels, and the others from training."""
        needs_depth = its_half.errors.mean() > 1.5 * first.errors.mean()
        # Small images have no more detail to show, so for them another network is the likelier gain.
        for network in sorted(self.networks, key=lambda each: self.survey.is_small and each == first.network):
            if network == first.network:
                size = self._size(network, 0 if needs_depth else MUCH_TUNING)
                if size and not 0.7 < math.prod(size) / math.prod(first.size) < 1.4:
                    yield network, size
            elif not (needs_depth and network.cost < first.network.cost):
                tuning = SOME_TUNING if network.step < math.inf else 0
                if size := self._size(network, tuning) or self._size(network, 0):
                    yield network, size

    def _sample(self, data: Dataset) -> Split:
        order = class_by_class(data.train.labels(data.classes))[:TRIAL_IMAGES]
        return Split([data.train.samples[at] for at in order], data.train.store, data.train.rows[order])

    def _options(self, network: Network, size: Size, depth: int, cost: Cost) -> dict[str, Any]:
        chosen = self._allowance(size).options(network, size, depth, cost, self.draft.values.get("epochs"))
        if self.deadline and (self.draft.flip or self.draft.alternate_flips):  # Such a cache could not end early.
            chosen["cache_features"] = False
        return chosen | {"int8_features": self.int8}

    def _try(self, network: Network, size: Size, planned: Recipe, data: Dataset, sample: Split) -> list[Trial]:
        """The whole network, and then cut short at each stage of its second half."""
        model, known = self.models[network], traits(network.name)
        cost, cache = measure(model, size), FeatureCache()
        frozen = self._options(network, size, network.stages, cost)["freeze"]
        plain = {"flip": False, "crop_area": None, "cache_features": frozen > 0, "int8_features": self.int8}
        recipe = replace(planned, size=size, freeze=frozen, cached_images=None, **plain)
        with quiet():
            if size != planned.size or planned.crop:
                sample = read_split(sample.samples, replace(data.preprocess, size=size), 1.0, "Decoding")
            batches = LabelBatches(sample, data.classes, recipe, self.hardware.device)
            spec, images = ModelSpec(network.name, known.mean, known.std), np.arange(len(sample))
            found = first_pass(model, spec, batches, images, len(images), self.hardware, cache)
        features, seconds = found.of_head, self._agreed(found.seconds_an_image)
        assert features is not None
        # This is longer than the first measurement, and so less a matter of one moment. A GPU may not have finished.
        if self.deadline and not self.tried_images and not self.hardware.is_gpu and seconds * len(images) > 0.4:
            self.seconds_a_pass = seconds / network.cost_at(size)
        trials = []
        for depth in range(network.stages, (network.stages - 1) // 2, -1):
            sizes = model.sizes[:depth]
            held_out = self._agreed(weigh_features(features[:, : sum(map(sum, sizes))], batches.labels, sizes)[1])
            trials.append(Trial(network, size, depth, held_out.errors, held_out.top1, cost, cache))
        return trials

    def _best(self, tried: list[Trial]) -> Trial:
        """By the errors to be expected after training. The first keeps its place unless it loses by more than noise."""
        allowances = {size: self._allowance(size) for size in dict.fromkeys(trial.size for trial in tried)}
        expected = [
            trial.errors * allowances[trial.size].error_factor(trial.network, trial.size, trial.share)
            for trial in tried
        ]
        gains = [expected[0] - errors for errors in expected]
        sure = [(gain.mean() - gain.std(correction=0) / len(gain) ** 0.5).item() for gain in gains]
        best = tried[sure.index(max(sure))] if max(sure) > _MIN_GAIN else tried[0]
        note(f"Tried on {len(best.errors):,} training images, each scored by a linear head on the others:")
        for trial, errors in zip(tried, expected, strict=True):
            if trial is best or trial.depth == trial.network.stages:
                error = 100 * errors.mean().clamp(max=1)
                figures = f"{trial.top1:.0f}% right when frozen; {error:.1f}% expected error in this time"
                note(f"  {'*' if trial is best else ' '} {trial}: {figures}")
        for network in self.missing:
            note(f"    {network.name.partition('.')[0]}: its weights could not be downloaded")
        return best
