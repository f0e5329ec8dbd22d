"""Colour augmentation, on whole batches."""

import numpy as np
import torch
from torch import Tensor

from ._random import Part, Rng, generator, like, rows_of

_LUMA = np.array([0.299, 0.587, 0.114])
# The principal components of ImageNet's pixels, as MXNet gives them; rows are R, G and B.
_EIGENVALUES = np.array([55.46, 4.794, 1.148]) / 255
_EIGENVECTORS = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])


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
