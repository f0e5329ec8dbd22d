"""How long a run will take, from a few real steps on a few images."""

import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ..training.checkpoint import Checkpointer
from ..training.loop import Trainer
from ..training.setup import FeatureCache
from ..training.task import Task
from ..tricks.head_fit import HEAD_FIT_IMAGES
from ..tricks.schedules import progressive_costs

FORWARD_SHARE = 1 / 3  # Of a step.
# Recipes that differ only in these take as long for an epoch.
FREE_OPTIONS = (
    *("epochs", "warmup_epochs", "lr", "head_lr", "schedule", "weight_decay", "bias_decay"),
    *("init", "zero_gamma", "label_smoothing", "temperature", "alternate_flips"),
)


class Timing(NamedTuple):
    fixed_seconds: float
    epoch_seconds: float
    feature_seconds: float


def estimate_time(whole: Task, set_up_seconds: float) -> Timing:
    recipe, data = whole.recipe, whole.data
    scoring = whole.seconds_to_score_an_image() * len(data.val)
    started = time.monotonic()
    # An epoch of these few images is one step, so a part of an epoch would be none.
    brief_recipe = replace(recipe, fit_head=False, compile=False, validate_every=0, epochs=1, warmup_epochs=0)
    few = replace(data, train=data.train.take(slice(recipe.batch_size)))
    task = type(whole)(replace(whole.setup, recipe=brief_recipe, data=few, features=FeatureCache()))
    task.prepare()
    preparing, features = time.monotonic() - started, 0.0
    if recipe.cache_features:
        preparing, features = 0.0, preparing * whole.image_count / task.image_count
    trainer = Trainer(task, brief_recipe, Checkpointer(Path(), started))
    step, costs = _step_seconds(trainer, 0.9), progressive_costs(recipe.size, recipe.start_size)
    if costs[0] < 1:  # The mean step lies between the smallest size's and the largest's.
        step += (_step_seconds(trainer, 0) - step) * (1 - fmean(costs)) / (1 - costs[0])
    if recipe.fit_head:
        preparing += step * FORWARD_SHARE * min(whole.image_count, HEAD_FIT_IMAGES) / recipe.batch_size
    on_the_way = scoring / recipe.validate_every if recipe.validate_every else 0
    epoch = step * whole.image_count / recipe.batch_size + on_the_way
    return Timing(set_up_seconds + preparing + scoring, epoch, features)


def _step_seconds(trainer: Trainer, progress: float) -> float:
    """Of the second of two steps: the first at a size is slow."""
    ends = []
    for _ in trainer.steps([(progress, progress + 0.01)] * 2):
        trainer.history.looks_healthy()  # Waits for the device.
        ends.append(time.monotonic())
    return ends[1] - ends[0]
