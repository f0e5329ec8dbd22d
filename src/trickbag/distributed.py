"""The ranks of one run and their collectives. In a single process they do nothing, and PyTorch is not imported."""

import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from .console import quiet
from .errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

_T = TypeVar("_T")
_MAX_WAIT = timedelta(days=7)  # For another machine's cache, or another rank's run of a study.


@dataclass(frozen=True)
class World:
    """Every rank must call the same methods in the same order. Only rank 0, the main one, writes the run folder."""

    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, count: int) -> slice:
        """This rank's part of `count` things; it may be empty."""
        return slice(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def all_gather(self, value: _T) -> list[_T]:
        """Every rank's value, in order."""
        values = [value] * self.size
        if self.size > 1:
            _distributed().all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        """Until every rank has come this far."""
        self.all_gather(None)

    def on_main(self, work: Callable[[], _T]) -> _T:
        """Run `work` on rank 0, and broadcast its result or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = work() if self.is_main else None
        except (InputError, OSError) as error:
            outcome[1] = error
        _distributed().broadcast_object_list(outcome)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def all_reduce_max(self, number: int) -> int:
        """Quick enough for every step: it goes between hosts, and waits for no GPU."""
        if self.size == 1:
            return number
        import torch

        _distributed().all_reduce(value := torch.tensor(number), _distributed().ReduceOp.MAX)
        return int(value)

    def all_reduce(self, tensor: "Tensor") -> None:
        if self.size > 1:
            _distributed().all_reduce(tensor)

    def broadcast(self, tensors: Iterable["Tensor"]) -> None:
        for tensor in tensors if self.size > 1 else ():
            _distributed().broadcast(tensor, 0)


SINGLE_PROCESS = World()


def launched_world() -> World:
    """What torchrun's variables say; nothing is connected."""
    if not os.environ.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR"}:
        return SINGLE_PROCESS
    return World(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def local_rank() -> int | None:
    return int(os.environ.get("LOCAL_RANK", 0)) if launched_world().size > 1 else None


@contextmanager
def init_distributed() -> Iterator[World]:
    """Connect to the other ranks, if there are any; the connection serves later calls too. Only rank 0 prints."""
    world = launched_world()
    if world.size > 1 and not _distributed().is_initialized():
        _connect(world)
    with quiet(not world.is_main):
        yield world


def _connect(world: World) -> None:
    import atexit

    import torch

    distributed = _distributed()
    has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
    store, _, _ = next(distributed.rendezvous("env://", timeout=_MAX_WAIT))
    attempt = distributed.PrefixStore(f"trickbag/{_agree_on_attempt(store, world)}/group", store)
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    distributed.init_process_group(backend, store=attempt, rank=world.rank, world_size=world.size, timeout=_MAX_WAIT)
    atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())


def _agree_on_attempt(store: Any, world: World) -> int:
    """A number that no earlier start has used.

    torchrun's store outlives a restart, with the addresses of the ranks that died. Its own count of restarts will
    not do, since it differs between machines. So each rank waits until a living rank 0 has answered it.
    """
    if world.is_main:
        attempt = store.add("trickbag/attempts", 1)
        for rank in range(1, world.size):
            store.set(store.get(f"trickbag/{attempt}/{rank}").decode(), str(attempt))
        return attempt
    answer = f"trickbag/{uuid.uuid4()}"
    while not store.check([answer]):
        store.set(f"trickbag/{store.add('trickbag/attempts', 0)}/{world.rank}", answer)
        time.sleep(0.02)
    return int(store.get(answer))


def _distributed() -> Any:
    import torch.distributed

    return torch.distributed
