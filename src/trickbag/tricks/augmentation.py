"""Augmentation within the frame: colours, flips, erasing and TrivialAugment."""

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from ._random import Part, Rng, generator, like, rows_of

_LUMA = np.array([0.299, 0.587, 0.114])
# The principal components of ImageNet's pixels, as MXNet gives them; rows are R, G and B.
_EIGENVALUES = np.array([55.46, 4.794, 1.148]) / 255
_EIGENVECTORS = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])
_AREA = (0.02, 1 / 3)
_STRETCH = 3.3
_MID_GREY = 128


def color_jitter(images: Tensor, strength: float = 0.4, *, rng: Rng = None, part: Part = None) -> Tensor:
    """Scale each image's brightness, contrast and saturation by draws from U(1 - strength, 1 + strength)."""
    count, rows = rows_of(images, part)
    brightness, contrast, saturation = generator(rng).uniform(1 - strength, 1 + strength, (3, count, 1, 1))[:, rows]
    # All three are linear, so they make one 3x3 matrix and one offset an image.
    matrices = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA[:, None])
    pixels = images.permute(0, 2, 3, 1).flatten(1, 2)
    mean_grey = (pixels @ like(_LUMA[:, None], images)).mean(1, keepdim=True)
    offsets = mean_grey * like(brightness * (1 - contrast), images)
    jittered = torch.baddbmm(offsets, pixels, like(matrices, images)).clamp_(0, 1)
    return jittered.unflatten(1, images.shape[2:]).permute(0, 3, 1, 2)


def pca_noise(images: Tensor, std: float = 0.1, *, rng: Rng = None, part: Part = None) -> Tensor:
    """Add one colour to each image, drawn along the principal components of natural light."""
    count, rows = rows_of(images, part)
    weights = generator(rng).normal(0, std, (count, 3)) * _EIGENVALUES
    return images + like((weights @ _EIGENVECTORS.T)[rows], images)[:, :, None, None]


def random_flips(count: int, *, rng: Rng = None) -> np.ndarray:
    """Which of `count` images to mirror: each with probability 0.5."""
    return generator(rng).random(count) < 0.5


def alternating_flips(first_flips: np.ndarray, epoch: int | np.ndarray) -> np.ndarray:
    """Mirror each image the other way than in the epoch before, so that two epochs show both sides."""
    return first_flips ^ (np.asarray(epoch) % 2 == 1)


def flip(images: Tensor, which: np.ndarray | None = None, *, rng: Rng = None) -> Tensor:
    """Mirror the images that `which` marks, by default a random half."""
    chosen = torch.from_numpy(random_flips(len(images), rng=rng) if which is None else which)
    return torch.where(chosen.to(images.device)[:, None, None, None], images.flip(-1), images)


def random_erasing(images: Tensor, probability: float = 0.25, *, rng: Rng = None, part: Part = None) -> Tensor:
    """In each image, with `probability`, paint a box of 2% to a third of its area in a random colour."""
    rng = generator(rng)
    count, rows = rows_of(images, part)
    _, channels, *shape = images.shape
    chosen = rng.random(count) < probability
    area = rng.uniform(*_AREA, (count, 1)) * np.prod(shape)
    ratio = _STRETCH ** (rng.uniform(-1, 1, (count, 1)) * [1, -1])
    sides = np.clip(np.round(np.sqrt(area * ratio)), 1, shape).astype(int)
    corners = rng.integers(0, shape - sides + 1)
    colours = like(rng.random((count, channels, 1, 1))[rows], images)
    erased = images.clone()
    for index in np.flatnonzero(chosen[rows]):
        row = rows[index]
        (top, left), (bottom, right) = corners[row], corners[row] + sides[row]
        erased[index, :, top:bottom, left:right] = colours[index]
    return erased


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
