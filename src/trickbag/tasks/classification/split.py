"""A classifier in two parts: the frozen stages, whose output is cached, and the rest."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ... import tricks
from ...models.multi_depth import MultiDepth
from ...models.structure import stages

Front = Callable[[Tensor], list[Tensor]]


def split_network(model: nn.Module, frozen: int) -> tuple[Front, nn.Module]:
    """The second part takes the first part's outputs as its arguments."""
    if isinstance(model, MultiDepth):
        return lambda images: handed_on(*model.run_stages(images, range(frozen)), model), _LaterStages(model, frozen)
    front, back = tricks.split_after(model, stages(model)[frozen - 1])
    return lambda images: [front(images)], back


def handed_on(pooled: list[Tensor], last: Tensor, model: MultiDepth) -> list[Tensor]:
    """What the rest of `model` needs from its first stages, in the type that they compute in."""
    outputs = [torch.cat(pooled, dim=1), *([last] if len(pooled) < len(model.segments) else [])]
    device = last.device.type
    return (
        [each.to(torch.get_autocast_dtype(device)) for each in outputs]
        if torch.is_autocast_enabled(device)
        else outputs
    )


class _LaterStages(nn.Module):
    def __init__(self, model: MultiDepth, frozen: int) -> None:
        super().__init__()
        self.model, self.numbers = model, range(frozen, len(model.segments))

    def forward(self, pooled: Tensor, x: Tensor | None = None) -> Tensor:
        return self.model.classify([pooled.float(), *([] if x is None else self.model.run_stages(x, self.numbers)[0])])
