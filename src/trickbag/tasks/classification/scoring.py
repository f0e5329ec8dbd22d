"""Scoring a multi-depth network on a CPU, where float32 for every image could take as long as the training."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ...console import progress
from ...data.dataset import Split
from ...training.task import Task
from .passes import forward_passes, in_batches, seconds_an_image

_MIN_IMAGES = 256
_MIN_CHECKED, _SAFETY = 16, 1.5
_TIME_WITH_CLOSE_CALLS = 1.15


def scores_quickly(task: Task) -> bool:
    return bool(task.recipe.depth) and not task.hardware.is_gpu and len(task.data.val) >= _MIN_IMAGES


def quick_logits(task: Task, split: Split) -> np.ndarray:
    """In the training precision. Close calls are repeated in float32, so that the labels are those of `predict`."""
    recipe = replace(task.recipe, int8_features=False)
    groups = in_batches(np.arange(len(split)), recipe.size, task.hardware)
    logits = np.empty((len(split), len(task.data.classes)), np.float32)
    with forward_passes(task.model, recipe, task.hardware) as run, progress("Scoring") as update:
        for group, found in zip(
            groups, run(partial(_logits, task), (_views(split, each) for each in groups)), strict=True
        ):
            logits[group] = found
            update((group[-1] + 1) / len(split))
    if recipe.precision == "float32":
        return logits

    second, first = np.partition(logits, -2, axis=1)[:, -2:].T
    margins, worst_error, checked = first - second, 0.0, 0
    groups = in_batches(np.argsort(margins), (2 * recipe.size[0], recipe.size[1]), task.hardware)
    with forward_passes(task.model, replace(recipe, precision="float32"), task.hardware) as run:
        for group, exact in zip(
            groups, run(partial(_logits, task), (_views(split, each) for each in groups)), strict=True
        ):
            errors = np.take_along_axis(exact - logits[group], np.argsort(exact, axis=1)[:, -2:], axis=1)
            worst_error, checked = max(worst_error, np.abs(np.diff(errors)).max()), checked + len(group)
            logits[group] = exact
            if checked >= _MIN_CHECKED and margins[group[-1]] > _SAFETY * worst_error:
                break
    return logits


def seconds_to_score_quickly(task: Task) -> float:
    computing = seconds_an_image(task.model, replace(task.recipe, int8_features=False), task.hardware)
    return computing * _TIME_WITH_CLOSE_CALLS + task.data.val.store.seconds_to_read_an_image()


def _views(split: Split, group: np.ndarray) -> np.ndarray:
    return np.stack(list(split.store.images(split.rows[group])))


def _logits(task: Task, views: np.ndarray) -> np.ndarray:
    model: Any = task.model
    inputs = task.inputs(torch.from_numpy(views).permute(0, 3, 1, 2) / 255)
    pooled = model.run_stages(inputs, range(len(model.segments)))[0]
    with torch.autocast("cpu", enabled=False):  # The head costs little, and its rounding would make more calls close.
        return model.classify(pooled).numpy()
