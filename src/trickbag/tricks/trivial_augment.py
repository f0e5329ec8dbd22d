"""TrivialAugment: one random operation an image, at a random strength."""

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from ._random import Part, Rng, generator, rows_of

_MID_GREY = 128


def trivial_augment(images: Tensor, *, rng: Rng = None, part: Part = None) -> Tensor:
    transform = v2.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR, fill=_MID_GREY)
    pictures = images.clamp(0, 1).mul_(255).round_().to(torch.uint8)
    count, rows = rows_of(images, part)
    seeds = generator(rng).integers(2**62, size=count)[rows]
    # torchvision draws from the global CPU generator.
    with torch.random.fork_rng(devices=[]):
        for picture, seed in zip(pictures, seeds, strict=True):
            torch.default_generator.manual_seed(int(seed))
            picture.copy_(transform(picture))
    return pictures.to(images.dtype).div_(255)
