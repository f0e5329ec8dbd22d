"""The device, and the number type that it is fast in."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from .allocator import keeping_freed_memory
from .distributed import SINGLE_PROCESS, World, local_rank
from .errors import InputError

_Model = TypeVar("_Model", bound=nn.Module)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    fast_precision: str
    world: World = SINGLE_PROCESS

    @property
    def is_gpu(self) -> bool:
        return self.device.type != "cpu"

    @property
    def memory_format(self) -> torch.memory_format:
        # Several of MPS's backward kernels fail on channels-last tensors.
        return torch.contiguous_format if self.device.type == "mps" else torch.channels_last

    @property
    def activation_memory(self) -> float:
        """The bytes that a step may fill. From the kind of device and not what is free now, so runs repeat."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory / 2
        return 3e9

    def place(self, model: _Model) -> _Model:
        model.to(self.device)
        for parameter in model.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.contiguous(memory_format=self.memory_format)
        return model

    def autocast(self, precision: str) -> torch.autocast:
        if precision == "float32":
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, getattr(torch, precision))

    @contextmanager
    def tuned(self) -> Iterator[None]:
        """Settings for speed. The caller's random state and cuDNN's settings come back afterwards."""
        benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            with keeping_freed_memory(), torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                yield
        finally:
            torch.backends.cudnn.benchmark = benchmark


def find_hardware(name: str = "auto", world: World = SINGLE_PROCESS) -> Hardware:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if world.size > 1 and name == "mps":
        raise InputError("Apple's MPS cannot be shared by several ranks. Run without torchrun, or use --device cpu.")
    if name.startswith("cuda") and local_rank() is not None:  # Whichever GPU a recipe names, each rank has its own.
        name = f"cuda:{local_rank()}"
    device = torch.device(name)
    if device.type == "cpu":
        # Emulated bfloat16 is slower than float32.
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return Hardware(device, "bfloat16" if native else "float32", world)
    if device.type == "cuda" and (device.index or 0) < torch.cuda.device_count():
        capability = torch.cuda.get_device_capability(device)[0]
        if local_rank() is not None:
            torch.cuda.set_device(device)
        return Hardware(device, "bfloat16" if capability >= 8 else "float16" if capability == 7 else "float32", world)
    if device.type == "mps" and torch.backends.mps.is_available():
        return Hardware(device, "float32")
    raise InputError(f"PyTorch finds no {name} device on this machine. Use --device auto or --device cpu.")
