"""Mixup and CutMix. One share is drawn for the batch, and each image's partner is the one before it."""

import math

from torch import Tensor

from ._random import Rng, generator


def mixup(
    images: Tensor, targets: Tensor, alpha: float = 0.2, *, share: float | None = None, rng: Rng = None
) -> tuple[Tensor, Tensor]:
    """Blend images and their (N, K) targets. Each keeps `share`, by default from Beta(alpha, alpha)."""
    if share is None:
        share = generator(rng).beta(alpha, alpha)
    return _blend(images, share), _blend(targets, share)


def cutmix(
    images: Tensor, targets: Tensor, alpha: float = 1.0, *, share: float | None = None, rng: Rng = None
) -> tuple[Tensor, Tensor]:
    """Paste a box from the partner. The targets are mixed by the area that the box really covers."""
    rng = generator(rng)
    if share is None:
        share = rng.beta(alpha, alpha)

    def span(length: int) -> slice:
        centre, half = rng.uniform(0, length), length * math.sqrt(1 - share) / 2
        return slice(max(0, round(centre - half)), round(centre + half))

    box = (..., span(images.shape[-2]), span(images.shape[-1]))
    mixed = images.clone()
    mixed[box] = images[box].roll(1, 0)
    return mixed, _blend(targets, 1 - images[box].numel() / images.numel())


def _blend(batch: Tensor, share: float) -> Tensor:
    if not batch.is_floating_point():
        raise TypeError("Mixing needs float images and (N, K) float targets; see smooth_labels().")
    return batch.lerp(batch.roll(1, 0), 1 - share)
