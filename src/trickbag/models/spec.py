"""All that it takes to build a saved network again."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..errors import InputError
from ..reparam import ReparamError, expand
from .factory import create_model, timm_name
from .multi_depth import MultiDepth
from .structure import shrink_stem

BACKBONE = "backbone.body.network."  # Where the named network's weights lie in a model with a head.


@dataclass(frozen=True)
class ModelSpec:
    name: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    small_stem: bool = False
    reparam: str = "none"
    head: dict[str, Any] | None = None  # What its task adds to the named network, which is then a backbone.
    depth: int | None = None  # The stages that are kept, for a multi-depth head.

    @property
    def architecture(self) -> str:
        """timm's name for it; for a network that timm would build wrongly, a name that timm refuses."""
        is_changed = self.small_stem or self.reparam != "none" or self.head or self.depth
        plain = None if is_changed else timm_name(self.name)
        return plain.partition(".")[0] if plain else f"trickbag_{self.name.partition('.')[0]}"

    def build(self, num_classes: int, size: tuple[int, int]) -> nn.Module:
        """The named network, untrained and without a task's `head`."""
        model = create_model(self.name, num_classes, size=size)
        if self.small_stem:
            shrink_stem(model)
        return add_branches(MultiDepth(model, self.depth, num_classes) if self.depth else model, self.reparam)


def add_branches(model: nn.Module, style: str, *, fresh: bool = False) -> nn.Module:
    try:
        return model if style == "none" else expand(model, style, fresh=fresh)
    except ReparamError as error:
        raise InputError(f"--reparam {style} cannot apply: {error}") from None


class Normalize(nn.Module):
    """From pixels between 0 and 1 to what the network was trained on."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.register_buffer("mean", Tensor(spec.mean).view(1, 3, 1, 1))
        self.register_buffer("std", Tensor(spec.std).view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std
