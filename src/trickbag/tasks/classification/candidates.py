"""The networks that a run may choose from, and how each could spend the run's time."""

import math
from dataclasses import dataclass
from typing import Any

from ...models.structure import Cost
from ...planning.survey import Survey
from .defaults import EPOCHS_THAT_REPAY_AUGMENTATION, PRETRAINED, SMALL_PRETRAINED, shaped
from .passes import TRIAL_IMAGES

Size = tuple[int, int]

REFERENCE_SIZE = (128, 128)
_MAX_SIDE, _MAX_SIDE_OF_SMALL_IMAGES = 448, 192
_USUAL_AREA = 224**2  # Beyond it, deeper training is worth more than pixels.
SOME_TUNING, MUCH_TUNING = 1.0, 3.5
_PIXELS_A_STEP = 900_000  # Times the trained share of the first network. On a CPU, more would take over 2 GB.
_SCORING, _FITTING = 1.5, 0.1  # In frozen passes, for each image.
_MIN_EPOCHS, _MIN_SHOWN, _MAX_EPOCHS = 0.9, 1500, 12  # A short run of many stages beats a longer one of few.
_IMAGES_TO_TRAIN_A_STAGE = 250
_MIN_SEEN = 1000


@dataclass(frozen=True)
class Network:
    name: str
    stages: int
    multiple: int  # Of its sizes.
    min_side: int  # Below it, a cheaper network is the better use of the time.
    cost: float  # Of a frozen pass at the reference size, against the first network's.
    step: float  # Of training all of it on an image, in frozen passes. Infinite if that only does harm.
    cached_values: float = 0  # For each pixel, at a stage where training may begin.
    handicap: float = 1.0  # A supervised network learns early, so a trial on few images flatters it.
    has_attention: bool = False

    def cost_at(self, size: Size) -> float:
        area = math.prod(size) / math.prod(REFERENCE_SIZE)
        return self.cost * area * (1 + 0.06 * (area - 1) * self.has_attention)


# In the order in which they are tried. All these weights are under the Apache 2.0 licence.
NETWORKS = (
    Network("dinov2_small", 6, multiple=16, min_side=96, cost=1.0, step=3.4, cached_values=1.5, has_attention=True),
    Network(SMALL_PRETRAINED, 5, multiple=32, min_side=64, cost=0.13, step=math.inf),
    Network(PRETRAINED, 4, multiple=32, min_side=96, cost=1.15, step=4.4, cached_values=3, handicap=1.35),
    Network("dinov2_base", 6, multiple=16, min_side=160, cost=3.6, step=3.4, cached_values=3, has_attention=True),
)


@dataclass(frozen=True)
class Allowance:
    """The time that is left, in frozen passes of the first network over one image at the reference size."""

    passes: float
    data: Survey
    is_timed: bool  # Otherwise scoring is free, so that the number of scored images chooses nothing.
    ranks: int = 1
    gpu: bool = False
    tried_images: int = 0  # Their features are there already.

    def left_for_steps(self, network: Network, size: Size, share: float = 1.0) -> float:
        """In passes over all images, after the frozen pass of a network that is cut to `share`. May be negative."""
        scoring = _SCORING * self.data.scored_images / self.ranks * self.is_timed
        each = self.passes / network.cost_at(size) - scoring * share
        return (each + self.tried_images * share) / self.data.images - share - _FITTING

    def tuning(self, network: Network, size: Size, share: float = 1.0) -> float:
        """For how many epochs a third of the network could be trained."""
        return max(0, self.left_for_steps(network, size, share)) * self.ranks / (network.step / 3)

    def share_seen(self, network: Network, size: Size, share: float = 1.0) -> float:
        """Of the training images."""
        return max(0, 1 + min(0, self.left_for_steps(network, size, share)) / (share + _FITTING))

    def error_factor(self, network: Network, size: Size, share: float = 1.0) -> float:
        """What training will make of a frozen network's errors. Measured on the suite's tuning sets."""
        tuning = min(self.tuning(network, size, share), 4) * min(1, self.data.images / _MIN_SHOWN)
        seen = max(self.share_seen(network, size, share), self.tried_images / self.data.images, 1e-6)
        return network.handicap * (1 + 6 * tuning) ** -0.11 * seen**-0.3

    def sizes(self, network: Network, max_cost: float = math.inf, max_cached: float = math.inf) -> list[Size]:
        """From the smallest. Pretrained networks expect large objects, so small images are enlarged."""
        largest = min(_MAX_SIDE, max(_MAX_SIDE_OF_SMALL_IMAGES, 1.5 * self.data.side))
        if network.cached_values:  # A larger size is not worth losing the cache for.
            largest = min(
                largest, max(REFERENCE_SIZE[0], (max_cached / self.data.images / network.cached_values) ** 0.5)
            )
        sides = range(network.min_side, int(largest) + 1, network.multiple)
        sizes = list(dict.fromkeys(shaped(side, self.data, network.multiple) for side in sides))
        return [size for size in sizes if network.cost_at(size) <= max_cost]

    def largest(self, network: Network, sizes: list[Size], tuning: float) -> Size | None:
        """That leaves time for so much `tuning`. Small sizes give that up, and then images, before they lose pixels."""
        for size in reversed(sizes):
            area, seen = math.prod(size), self.share_seen(network, size)
            if area > math.prod(REFERENCE_SIZE):
                fits = seen >= 0.95 and self.tuning(network, size) >= max(tuning, MUCH_TUNING * (area > _USUAL_AREA))
            else:
                is_enough = seen * self.data.images >= _MIN_SEEN if self.is_timed else size == sizes[0]
                fits = seen >= 0.7 or (area < math.prod(REFERENCE_SIZE) and is_enough)
            if fits:
                return size
        return None

    def options(self, network: Network, size: Size, depth: int, cost: Cost, epochs: float | None) -> dict[str, Any]:
        """The recipe's values for a network whose first `depth` stages are kept. `cost` is of all its stages."""
        shares = [before / cost.multiply_adds for before in cost.before_stage]
        seen = self.share_seen(network, size, shares[depth]) if self.is_timed else 1
        chosen: dict[str, Any] = {"model": network.name, "depth": depth, "size": size}
        if seen < 0.5:
            chosen["cached_images"] = round(2 * seen * self.data.images) + TRIAL_IMAGES  # To bound the memory.
        if seen < 0.5 or network.step == math.inf:
            return chosen | {"freeze": depth, "epochs": 1.0}

        def affordable(frozen: int) -> float:
            return self.tuning(network, size, shares[depth]) / 3 / (shares[depth] - shares[frozen])

        least = max(0, depth - 1 - self.data.images // _IMAGES_TO_TRAIN_A_STAGE)
        # With the first stage frozen, what comes before it is cached. Without, the images are augmented.
        brief = max(_MIN_EPOCHS, min(3, _MIN_SHOWN / self.data.images))
        wanted = {frozen: brief if frozen else EPOCHS_THAT_REPAY_AUGMENTATION for frozen in range(least, depth)}
        frozen = next((each for each in wanted if affordable(each) >= (epochs or wanted[each])), depth - 1)
        length = min(affordable(frozen), EPOCHS_THAT_REPAY_AUGMENTATION - 1 if frozen else _MAX_EPOCHS)
        fitting = _PIXELS_A_STEP / math.prod(REFERENCE_SIZE) / network.cost_at(size) / (shares[depth] - shares[frozen])
        if fitting < 32 and not self.gpu:
            chosen["batch_size"] = 16 if fitting >= 14 else 8
        return chosen | {"freeze": frozen, "epochs": max(length, 0.1) if self.is_timed else max(1.0, round(length, 1))}
