"""A second head for augmented images, which makes flips and crops safe whatever the labels mean."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from .overriding import overriding_forward


class AuxiliaryHead(nn.ModuleList):
    """Copies of a network's last layers, to be trained on the mirrored or cropped images and then thrown away.

    The layers before them learn from every image. The network's own head sees only those that are whole, so it is never
    told that a left arrow points right, or that a part has a defect which was cut off. Optimise these parameters too.
    """

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__(copy.deepcopy(layer) for layer in layers)
        self._copies = dict(zip(layers, self, strict=True))

    def attached(self, model: nn.Module) -> AbstractContextManager[None]:
        """Within the block and in training mode, each layer gives its own K outputs and then its copy's K."""
        return overriding_forward(
            model, lambda layer: partial(_both, self._copies[layer]) if layer in self._copies else None
        )


def _both(auxiliary: nn.Module, layer: nn.Module, x: Tensor) -> Tensor:
    own = type(layer).forward(layer, x)
    return torch.cat([own, auxiliary(x)], dim=-1 if isinstance(layer, nn.Linear) else 1) if layer.training else own
