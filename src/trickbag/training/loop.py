"""The training loop."""

from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import Tensor, nn

from .. import tricks
from ..console import progress
from ..hardware import Hardware
from ..models.workarounds import workarounds
from ..randomness import torch_seed
from ..recipe import Recipe
from .guards import NormStatistics
from .history import History
from .optimizers import make_optimizers, make_scaler
from .pace import Span, warmup_length


class Task(Protocol):
    """What the loop needs from a task."""

    model: nn.Module
    image_count: int

    def enter_training_mode(self) -> None: ...

    def batch(self, step: int, progress: float) -> tuple[Tensor, ...]:
        """Tensors with one row for each image of the step."""

    def loss(self, batch: tuple[Tensor, ...], step: int, part: int) -> Tensor: ...


def fit(task: Task, recipe: Recipe, hardware: Hardware, pace: Iterable[Span], validate: Callable[[], float]) -> History:
    """Train `task.model` in place. It ends with the last step's weights, or their moving average."""
    warmup = warmup_length(recipe, task.image_count)
    task.enter_training_mode()
    optimizers = make_optimizers(task.model, recipe)
    scaler = make_scaler(recipe, hardware.device)
    statistics = NormStatistics(task.model, fresh=not recipe.pretrained)
    average = tricks.WeightAverage(task.model) if recipe.ema else None
    history = History(recipe.lr)

    def train_step(step: int, done: float, lr: float) -> Tensor:
        torch.manual_seed(torch_seed(recipe.seed, "network", step))
        statistics.forget_initial_values(step)
        parts = zip(*(tensor.tensor_split(recipe.accumulate) for tensor in task.batch(step, done)), strict=True)
        total = torch.zeros((), device=hardware.device)
        for number, part in enumerate(parts):
            with hardware.autocast(recipe.precision):
                loss = task.loss(part, step, number) * len(part[0]) / recipe.batch_size
            scaler.scale(loss).backward()
            total += loss.detach()
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        statistics.undo_if_not_finite()
        if average:
            average.update()
        return total

    def score_so_far() -> float:
        if average:
            average.apply()
        score = validate()
        if average:
            average.apply()
        task.enter_training_mode()
        return score

    epoch = lr = 0.0
    with workarounds(task.model), progress("Training") as update:
        for step, (start, end) in enumerate(pace):
            if int(epoch) > len(history.rows):
                is_due = recipe.validate_every and int(epoch) % recipe.validate_every == 0
                history.end_epoch(epoch, lr, score_so_far() if is_due else None)
            lr = tricks.learning_rate(start, end, peak=recipe.lr, warmup_length=warmup, schedule=recipe.schedule)
            history.record(train_step(step, start, lr))
            epoch = (step + 1) * recipe.batch_size / task.image_count
            update(end, history.summary)
    history.end_epoch(epoch, lr, None)
    history.watch.check()
    if average:
        average.apply()
    return history
