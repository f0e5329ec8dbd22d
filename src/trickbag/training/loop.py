"""The training loop."""

import copy
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import tricks
from ..console import note, progress
from ..distributed import World
from ..errors import is_out_of_memory
from ..models.kernels import fast_kernels
from ..parallel import Map, batch_threads
from ..randomness import torch_seed
from ..recipe import Recipe
from .checkpoint import Checkpoint, Checkpointer
from .guards import BatchNormGuard
from .history import History
from .optimizers import load_optimizers, make_optimizers, make_scaler, optimizer_tensors, update_loss_scale
from .pace import Span, TimedPace, warmup_length
from .task import Task


class _Loss(nn.Module):
    """The task as one module, which is what DistributedDataParallel wraps."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model, self.auxiliary, self.forward = task.model, task.auxiliary, task.loss


class Trainer:
    """The optimisers' state, and the step that trains `task.model` in place."""

    def __init__(self, task: Task, recipe: Recipe, checkpointer: Checkpointer, timed: TimedPace | None = None) -> None:
        self.task, self.recipe, self.checkpointer, self.timed = task, recipe, checkpointer, timed
        self.hardware, self.world = task.hardware, task.hardware.world
        task.train_mode()
        self.optimizers = make_optimizers(task.model, recipe, task.backbone, task.auxiliary)
        self.scaler = make_scaler(recipe, self.hardware.device)
        self.ema = tricks.WeightAverage(task.model) if recipe.ema else None
        self.history = History(recipe.lr)
        self.step, self.lr = 0, 0.0
        self.in_threads: Map = map
        if checkpointer.saved:
            self._restore(checkpointer.saved)
        self.first_step = self.step
        self.scaler.scale(torch.ones((), device=self.hardware.device))  # Its first call is not safe in threads.
        self.batch_norm = BatchNormGuard(task.model, fresh=not recipe.pretrained)
        self.loss: Any = DistributedDataParallel(_Loss(task)) if self.world.size > 1 else task.loss
        # Batch norm needs two images. A rank with fewer reuses another rank's shard, with a loss weight of 0.
        working = min(self.world.size, recipe.batch_size // 2)
        self.rows = World(self.world.rank % working, working).shard(recipe.batch_size)
        self.weight = 1 / recipe.batch_size if self.world.rank < working else 0.0

    @property
    def epoch(self) -> float:
        return self.step * self.recipe.batch_size / self.task.image_count

    def steps(self, pace: Iterable[Span]) -> Generator[None, None, None]:
        """Take the pace's steps, pausing after each where a checkpoint can be made."""
        recipe, model = self.recipe, self.task.model
        warmup = warmup_length(recipe, self.task.image_count)
        # Two halves' gradients add up to the same bits in either order. Three parts' would not.
        is_alone = not self.hardware.is_gpu and self.world.size == recipe.accumulate == 1
        with (
            fast_kernels(model, recipe.winograd),
            self.task.auxiliary.attached(model),
            batch_threads(2 if is_alone and self.task.splits_over_threads() else 1) as self.in_threads,
            progress("Training") as update,
        ):
            for start, end in pace:
                if int(self.epoch) > len(self.history.rows):
                    score = None
                    if recipe.validate_every and int(self.epoch) % recipe.validate_every == 0:
                        with self.final_weights():
                            score = self.task.score(self.task.data.val).metrics[self.task.outputs.metric]
                    self.history.end_epoch(self.epoch, self.lr, score)
                self.lr = tricks.learning_rate(
                    start, end, peak=recipe.lr, warmup_length=warmup, schedule=recipe.schedule
                )
                self.history.record(self._train_step(start), self.lr)
                self.step += 1
                update(end, self.history.summary)
                yield

    def _train_step(self, done: float) -> Tensor:
        loss = self._gradients_within_memory(done)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self.lr * group.get("rate", 1)
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        loss = update_loss_scale(self.scaler, loss)
        self.batch_norm.undo_if_not_finite()
        if self.ema:
            self.ema.update()
        self.world.all_reduce(loss)
        return loss

    def _gradients(self, done: float) -> Tensor:
        rank = f" {self.world.rank}" if self.world.rank else ""
        torch.manual_seed(torch_seed(self.recipe.seed, "network" + rank, self.step))
        self.batch_norm.forget_initial_values(self.step)
        batch = self.task.batch(self.step, done, self.rows)
        count, parts, first = len(batch[0]), self.recipe.accumulate, self.rows.start

        def backward(rows: tuple[int, int]) -> Tensor:
            start, end = rows
            with self.loss.no_sync() if self.world.size > 1 and end < count else nullcontext():
                with self.hardware.autocast(self.recipe.precision):
                    part = tuple(tensor[start:end] for tensor in batch)
                    loss = self.loss(part, self.step, slice(first + start, first + end)) * (end - start) * self.weight
                self.scaler.scale(loss * self.world.size).backward()  # The ranks' gradients are averaged.
            return loss.detach()

        run, parts = (self.in_threads, 2) if parts == 1 and self.in_threads is not map else (map, parts)
        losses = run(backward, pairwise(-(-count * part // parts) for part in range(parts + 1)))
        return sum(losses, torch.zeros((), device=self.hardware.device))

    def _gradients_within_memory(self, done: float) -> Tensor:
        while True:
            try:
                return self._gradients(done)
            except (RuntimeError, MemoryError) as error:
                parts = min(2 * self.recipe.accumulate, self.recipe.batch_size // 2)
                # Other ranks are already waiting in this step, and a CUDA graph cannot accumulate.
                is_stuck = parts == self.recipe.accumulate or self.world.size > 1 or self.recipe.compile
                if is_stuck or not is_out_of_memory(error):
                    raise
            note(f"The device ran out of memory. Going on with --accumulate {parts}; the batch stays the same.")
            self.recipe = replace(self.recipe, accumulate=parts)
            for optimizer in self.optimizers:
                optimizer.zero_grad()
            self.batch_norm.undo()

    @contextmanager
    def final_weights(self, keep: bool = False) -> Iterator[None]:
        """Within the block the model is as if the run ended here. With `keep`, it stays so unless the block fails."""
        if self.ema:
            self.ema.apply()
        self.world.broadcast(self.task.model.buffers())
        try:
            yield
        except BaseException:
            keep = False
            raise
        finally:
            if not keep:
                self.task.train_mode()
                if self.ema:
                    self.ema.apply()

    def whole_history(self) -> History:
        """With a row for the last epoch."""
        history = copy.deepcopy(self.history)
        history.end_epoch(self.epoch, self.lr, None)
        return history

    def recipe_as_run(self) -> Recipe:
        """The recipe that repeats these steps without a clock."""
        recipe = self.timed.as_run(self.task.image_count) if self.timed else self.recipe
        return replace(recipe, accumulate=self.recipe.accumulate)

    def save(self) -> None:
        """All that the next step depends on; random draws are functions of the step. Nothing if training looks bad."""
        if not self.history.looks_healthy():
            return
        tensors = {f"model/{name}": tensor for name, tensor in self.task.model.state_dict().items()}
        tensors |= {f"auxiliary/{name}": tensor for name, tensor in self.task.auxiliary.state_dict().items()}
        tensors |= {f"optimizer/{name}": tensor for name, tensor in optimizer_tensors(self.optimizers)}
        tensors |= {f"average/{n}": tensor for n, tensor in enumerate(self.ema.averages if self.ema else ())}
        facts = {"step": self.step, "lr": self.lr, "scaler": self.scaler.state_dict(), "history": self.history.state()}
        facts |= {"recipe": vars(self.recipe), "spec": vars(self.task.run.spec)}
        self.checkpointer.save(tensors, facts | {"pace": self.timed and self.timed.counts_up_to(self.step)})

    def _restore(self, saved: Checkpoint) -> None:
        self.step, self.lr = saved.facts["step"], saved.facts["lr"]
        self.task.model.load_state_dict(saved.under("model/"))
        self.task.auxiliary.load_state_dict(saved.under("auxiliary/"))
        load_optimizers(self.optimizers, saved.under("optimizer/"))
        self.scaler.load_state_dict(saved.facts["scaler"])
        self.history.restore(saved.facts["history"])
        if self.ema:
            self.ema.updates = self.step
            for number, average in enumerate(self.ema.averages):
                average.copy_(saved.tensors[f"average/{number}"])
