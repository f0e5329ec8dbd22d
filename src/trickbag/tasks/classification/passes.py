"""Forward passes over many images while the weights stay fixed: for features, for trials and for scoring."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import nn

from ...hardware import Hardware
from ...models.kernels import fast_kernels, fixed_weights
from ...parallel import Map, batch_threads
from ...randomness import stream
from ...recipe import Recipe

_PIXELS_A_THREAD, _PIXELS_ON_A_GPU = 270_000, 4_000_000
_MAX_THREADS = 8
IMAGES_A_ROUND, TRIAL_IMAGES = 5, 320


def class_by_class(labels: np.ndarray) -> np.ndarray:
    """An order that takes a few images of each class in turn, so that any start of it can stand for the whole."""
    shuffled = stream(0, "first pass").permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    ranks = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return by_class[np.argsort(ranks // IMAGES_A_ROUND, kind="stable")]


def in_batches(rows: np.ndarray, size: tuple[int, int], hardware: Hardware) -> list[np.ndarray]:
    count = max(1, (_PIXELS_ON_A_GPU if hardware.is_gpu else _PIXELS_A_THREAD) // (size[0] * size[1]))
    return np.split(rows, range(count, len(rows), count))


@contextmanager
def forward_passes(model: nn.Module, recipe: Recipe, hardware: Hardware) -> Iterator[Map]:
    """Yield a `map` for functions that run `model` on a batch, in eval mode and the recipe's number types."""
    is_prepared = False

    def run(function: Callable[[Any], Any], batches: Iterable[Any]) -> Iterator[Any]:
        nonlocal is_prepared

        def forward(batch: Any) -> Any:
            with torch.no_grad(), hardware.autocast(recipe.precision):
                return function(batch)

        # The first batch packs the weights and calibrates int8, so no other may run beside it.
        remaining = iter(batches)
        first, is_prepared = list(map(forward, islice(remaining, 0 if is_prepared else 1))), True
        return chain(first, in_threads(forward, remaining))

    with (
        fixed_weights(model.eval(), recipe.winograd, recipe.int8_features),
        fast_kernels(model, winograd=False),
        batch_threads(1 if hardware.is_gpu else _MAX_THREADS) as in_threads,
    ):
        yield run


def seconds_an_image(model: nn.Module, recipe: Recipe, hardware: Hardware) -> float:
    """Of a pass, measured on a few batches of noise."""
    count = 1 + len(in_batches(np.arange(1024), recipe.size, hardware)[0]) // 2
    noise = torch.from_numpy(stream(0, "timing").standard_normal((count, *recipe.size, 3), np.float32))
    inputs = noise.to(hardware.device).permute(0, 3, 1, 2).contiguous(memory_format=hardware.memory_format)
    batches, timings = [inputs] * (1 if hardware.is_gpu else min(_MAX_THREADS, torch.get_num_threads())), []
    with forward_passes(model, recipe, hardware) as run:
        run(model, [inputs])
        for _ in range(2):
            started = time.monotonic()
            list(run(lambda batch: model(batch).cpu(), batches))
            timings.append(time.monotonic() - started)
    return min(timings) / (count * len(batches))
