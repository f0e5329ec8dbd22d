"""The pass before the first step: it caches the frozen stages' output, and collects what the head is fitted to."""

import threading
import time
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from torch import Tensor, nn

from ...console import progress
from ...deadline import Deadline
from ...hardware import Hardware
from ...models.multi_depth import MultiDepth
from ...models.spec import ModelSpec, Normalize
from ...models.structure import heads
from ...recipe import Recipe
from ...training.setup import FeatureCache
from ...tricks.head_fit import HEAD_FIT_IMAGES
from .batches import LabelBatches
from .passes import IMAGES_A_ROUND, TRIAL_IMAGES, forward_passes, in_batches
from .split import split_network

_HEAD_FIT_IMAGES_PER_CLASS = 10
# Of the time. A cache needs only enough to fit the head and take a few steps; without one, the steps see the images.
_SHARE_LEFT_WITH_A_CACHE, _SHARE_LEFT_WITHOUT = 0.06, 0.5


@dataclass(frozen=True)
class Features:
    """Rows follow `images`. With flips, the frozen stages' rows then follow them again, mirrored."""

    images: np.ndarray
    frozen: list[Tensor]  # Maps have their channels last.
    of_head: Tensor | None  # Of the first images only.
    seconds_an_image: float  # After the first batch; 0 if there was no other.


def _as_stored(outputs: list[Tensor]) -> list[Tensor]:
    return [each.movedim(1, -1) if each.ndim == 4 else each for each in outputs]


def head_fit_images(recipe: Recipe, class_count: int) -> int:
    """A multi-depth head has many more weights, and may be all that is trained."""
    return max(HEAD_FIT_IMAGES * (4 if recipe.depth else 1), _HEAD_FIT_IMAGES_PER_CLASS * class_count)


def first_pass(
    model: nn.Module,
    spec: ModelSpec,
    batches: LabelBatches,
    images: np.ndarray,
    for_head: int,
    hardware: Hardware,
    cache: FeatureCache,
    deadline: Deadline | None = None,
) -> Features:
    """Over `images`, of which the first `for_head` go all the way to the head.

    Where time runs short the pass ends early, unless it caches the mirrored images too.
    """
    recipe, normalize = batches.recipe, Normalize(spec).to(hardware.device)
    # Only whole batches are left out, since the rounding of an image's features depends on its batch.
    first_round = np.minimum(np.bincount(batches.labels), IMAGES_A_ROUND).sum()
    wanted = max(first_round, recipe.cached_images or (len(images) if recipe.cache_features else for_head))
    groups = [group for group in in_batches(np.arange(len(images)), recipe.size, hardware) if group[0] < wanted]
    images, for_head = images[: groups[-1][-1] + 1], sum(len(group) for group in groups if group[0] < for_head)
    groups += [group + len(images) for group in groups] if recipe.flip and recipe.cache_features else []
    total, first_images = int(groups[-1][-1]) + 1, batches.store.digests[batches.rows[images[:TRIAL_IMAGES]]]
    key = recipe.size, recipe.resize, recipe.crop_fraction, recipe.flip, first_images.array.tobytes()
    front, back = split_network(model.eval(), recipe.freeze) if recipe.cache_features else (None, model)
    seen = threading.local()  # Each thread finds the head's input for its own last batch.

    def outputs(rows: np.ndarray) -> list[Tensor]:
        flips, places = np.divmod(rows, len(images))
        inputs = normalize(batches.plain(images[places], flips > 0)).contiguous(memory_format=hardware.memory_format)
        frozen = front(inputs) if front else []
        if rows[0] >= for_head:
            return _as_stored(frozen)
        back(*[each.clone() for each in frozen] or [inputs])  # Its first layer may work in place.
        return [*_as_stored(frozen), seen.features]

    may_end_early = not (front and recipe.flip)
    kept_back = deadline.left() * (_SHARE_LEFT_WITH_A_CACHE if front else _SHARE_LEFT_WITHOUT) if deadline else 0
    started = time.monotonic() + cache.seconds_saved
    head = model.standardize if isinstance(model, MultiDepth) else heads(model)[0]
    with (
        head.register_forward_pre_hook(lambda _, inputs: setattr(seen, "features", inputs[0].flatten(1).float())),
        forward_passes(model, recipe, hardware) as run,
        progress("Computing frozen features", None if may_end_early else deadline) as update,
    ):
        (first,) = run(outputs, groups[:1])
        known = (cache.get(key, first) if front else None) or first
        frozen_count = len(first) - bool(for_head)
        stored, done = list(map(_with_room, known, [*[total] * frozen_count, for_head])), len(known[0])
        rest = [group for group in groups if group[-1] >= done]
        rest_started, done_before = time.monotonic(), done
        ticks = deadline.slowdown.watch() if deadline else repeat(None)
        for group, found, _ in zip(rest, run(outputs, rest), ticks, strict=False):
            for whole, part in zip(stored, found, strict=False):
                whole[group[0] : group[-1] + 1] = part
            update((done := int(group[-1]) + 1) / total)
            if deadline and may_end_early and done < first_round:  # No class may be left out.
                deadline.project(rest_started, done / first_round, "computing frozen features")
            elif deadline and may_end_early and deadline.left() < kept_back:
                break
    seconds = (time.monotonic() - rest_started) / (done - done_before) if rest else 0
    done = min(hardware.world.all_gather(done))
    stored = [each[:done] for each in stored]
    if front:
        cache.put(key, stored, time.monotonic() + cache.seconds_saved - started)
    return Features(images[:done], stored[:frozen_count], stored[-1] if for_head else None, seconds)


def _with_room(rows: Tensor, length: int) -> Tensor:
    if len(rows) >= length:
        return rows[:length]
    whole = rows.new_empty(length, *rows.shape[1:])
    whole[: len(rows)] = rows
    return whole
