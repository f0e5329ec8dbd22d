"""A network cut after some stages, with a head that reads all of them.

The last stage knows the objects of its pretraining. Earlier ones know the textures and shapes that other pictures need.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .structure import probe_image, stage_info, stages


class Pool(nn.Module):
    """The mean and the spread of each channel over the picture. A transformer's class token comes before them."""

    def __init__(self, channels: int, of_tokens: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels, elementwise_affine=False) if of_tokens else None
        self.sizes = [channels] * (3 if of_tokens else 2)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.norm:
            x = self.norm(x)
            first, places = [x[:, 0]], x[:, 1:]
        else:
            first, places = [], x.flatten(2).transpose(1, 2)
        mean = places.mean(1, keepdim=True)
        spread = ((places - mean).square().mean(1) + 1e-4).sqrt()
        return torch.cat([*first, mean.flatten(1), spread], dim=1)


class Standardize(nn.Module):
    """Fitting the head sets these, and training leaves them."""

    mean: Tensor
    scale: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) * self.scale


class MultiDepth(nn.Module):
    """It takes over the first `depth` stages of `network`, under their own names. They must form a plain chain."""

    def __init__(self, network: Any, depth: int, num_classes: int) -> None:
        super().__init__()
        ends = stages(network)[:depth]
        self.feature_info = [stage_info(network)[end] for end in ends]
        chains = [_chain_up_to(network, end) for end in ends]
        self.segments = [chain[len(before) :] for before, chain in pairwise([[], *chains])]
        _cut_after(network, ends[-1])
        for name, child in network.named_children():
            self.add_module(name, child)
        pools = [Pool(entry["num_chs"], _has_tokens(network)) for entry in self.feature_info]
        self.sizes = [pool.sizes for pool in pools]  # Of the head's inputs, stage by stage.
        self.pools, self.standardize = nn.ModuleList(pools), Standardize(sum(map(sum, self.sizes)))
        self.head = nn.Linear(sum(map(sum, self.sizes)), num_classes)

    def get_classifier(self) -> nn.Module:
        return self.head

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(self.run_stages(images, range(len(self.segments)))[0])

    def run_stages(self, x: Tensor, numbers: Sequence[int]) -> tuple[list[Tensor], Tensor]:
        """Each of these stages' pooled output, and the last one's whole."""
        pooled = []
        for number in numbers:
            for name in self.segments[number]:
                x = self.get_submodule(name)(x)
            pooled.append(self.pools[number](x))
        return pooled, x

    def classify(self, pooled: list[Tensor]) -> Tensor:
        return self.head(self.standardize(torch.cat(pooled, dim=1)))


@torch.no_grad()
def is_chain(network: nn.Module, depth: int, size: tuple[int, int]) -> bool:
    """Whether its first stages give the same maps or tokens when their parts are simply run in a row."""
    last, seen = stages(network)[depth - 1], list[Tensor]()
    x = image = probe_image(size)
    try:
        with network.get_submodule(last).register_forward_hook(lambda _, __, output: seen.append(output.clone())):
            network.eval()(image)
        for name in _chain_up_to(network, last):
            x = network.get_submodule(name)(x)
        channels = stage_info(network)[last]["num_chs"]
        return torch.equal(x, seen[0]) and x.shape[2 if _has_tokens(network) else 1] == channels
    except Exception:  # Whatever the network's own code makes of an input that it did not expect.
        return False


def _has_tokens(network: nn.Module) -> bool:
    return any(hasattr(child, "class_token") for child in network.children())


def _chain_up_to(network: nn.Module, last: str) -> list[str]:
    child, _, rest = last.partition(".")
    names = list(dict(network.named_children()))
    inner = [f"{child}.{name}" for name in _chain_up_to(network.get_submodule(child), rest)] if rest else [child]
    return names[: names.index(child)] + inner


def _cut_after(network: nn.Module, last: str) -> None:
    for part in last.split("."):
        names = list(dict(network.named_children()))
        for name in names[names.index(part) + 1 :]:
            delattr(network, name)
        network = network.get_submodule(part)
