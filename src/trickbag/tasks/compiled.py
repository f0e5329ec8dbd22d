"""Run a network compiled, or eagerly where that fails."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..console import note

EAGER_STEPS = 10  # Batch norm's momentum changes in the first steps, and each change would compile anew.


class Compiled:
    """The weights stay the network's own, so nothing that is saved knows of compilation."""

    def __init__(self, network: nn.Module, cuda_graphs: bool) -> None:
        self.network = network
        # One graph for each of the few sizes is faster than one for all.
        mode = "reduce-overhead" if cuda_graphs else None
        self.run: Callable[[Tensor], Tensor] = torch.compile(network, mode=mode, dynamic=False)

    def __call__(self, inputs: Tensor) -> Tensor:
        try:
            return self.run(inputs)
        except torch._dynamo.exc.TorchDynamoException as error:
            note(f"Compiling failed, so training goes on without it: {str(error).strip().splitlines()[0]}")
            self.run = self.network
            return self.run(inputs)
