"""The processes that work on one run: this one alone, or those that torchrun started. Alone, it imports no PyTorch."""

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
_LONGEST_WAIT = timedelta(days=7)  # For another machine's cache, or another rank's run of a study.


@dataclass(frozen=True)
class Team:
    """Every rank must call the same methods in the same order. Rank 0, the leader, alone writes the run folder."""

    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        """This rank's part of `count` things; it may be empty."""
        return slice(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value, in order."""
        values = [value] * self.size
        if self.size > 1:
            _distributed().all_gather_object(values, value)
        return values

    def wait(self) -> None:
        """Until every rank has come this far."""
        self.gather(None)

    def from_leader(self, work: Callable[[], _T]) -> _T:
        """Only the leader does the work. All get its result, or its refusal."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = work() if self.is_leader else None
        except (InputError, OSError) as error:
            outcome[1] = error
        _distributed().broadcast_object_list(outcome)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def highest(self, number: int) -> int:
        """Quick enough for every step: it goes between hosts, and waits for no GPU."""
        if self.size == 1:
            return number
        import torch

        _distributed().all_reduce(value := torch.tensor(number), _distributed().ReduceOp.MAX)
        return int(value)

    def add_up(self, tensor: "Tensor") -> None:
        if self.size > 1:
            _distributed().all_reduce(tensor)

    def copy_leaders(self, tensors: Iterable["Tensor"]) -> None:
        for tensor in tensors if self.size > 1 else ():
            _distributed().broadcast(tensor, 0)


ALONE = Team()


def launched_team() -> Team:
    """What torchrun's variables say; nothing is connected."""
    if not os.environ.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR"}:
        return ALONE
    return Team(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def local_rank() -> int | None:
    return int(os.environ.get("LOCAL_RANK", 0)) if launched_team().size > 1 else None


@contextmanager
def joining_team() -> Iterator[Team]:
    """Connect to the other ranks, if there are any; the connection serves later calls too. Only the leader speaks."""
    team = launched_team()
    if team.size > 1 and not _distributed().is_initialized():
        _connect(team)
    with quiet(not team.is_leader):
        yield team


def _connect(team: Team) -> None:
    import atexit

    import torch

    distributed = _distributed()
    has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
    store, _, _ = next(distributed.rendezvous("env://", timeout=_LONGEST_WAIT))
    attempt = distributed.PrefixStore(f"trickbag/{_agree_on_attempt(store, team)}/group", store)
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    distributed.init_process_group(backend, store=attempt, rank=team.rank, world_size=team.size, timeout=_LONGEST_WAIT)
    atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())


def _agree_on_attempt(store: Any, team: Team) -> int:
    """A number that no earlier start has used.

    torchrun's store outlives a restart, with the addresses of the ranks that died. Its own count of restarts will
    not do, since it differs between machines. So each rank waits until a living leader has answered it.
    """
    if team.is_leader:
        attempt = store.add("trickbag/attempts", 1)
        for rank in range(1, team.size):
            store.set(store.get(f"trickbag/{attempt}/{rank}").decode(), str(attempt))
        return attempt
    answer = f"trickbag/{uuid.uuid4()}"
    while not store.check([answer]):
        store.set(f"trickbag/{store.add('trickbag/attempts', 0)}/{team.rank}", answer)
        time.sleep(0.02)
    return int(store.get(answer))


def _distributed() -> Any:
    import torch.distributed

    return torch.distributed
