"""Each training trick alone, for use in any PyTorch loop.

Images are float batches of shape (N, 3, H, W) from 0 to 1. Random tricks take a NumPy generator as `rng`;
without one they follow `torch.manual_seed`.
"""

from timm.layers import drop_path as stochastic_depth
from timm.optim import Lars

from .augmentation import (
    alternating_flips,
    color_jitter,
    flip,
    pca_noise,
    random_erasing,
    random_flips,
    trivial_augment,
)
from .auxiliary_head import AuxiliaryHead
from .crop import crop_boxes, random_resized_crop, resample, shift_boxes
from .ema import WeightAverage, ema_decay, ema_update
from .freeze import freeze, split_after
from .head_fit import fit_head
from .initialization import he_init, whiten, xavier_init, zero_gamma
from .losses import balanced_weights, distillation_loss, smooth_labels
from .mixing import cutmix, mixup
from .muon import Muon, orthogonalize
from .regularization import dropout, no_bias_decay
from .schedules import cosine_decay, learning_rate, linear_scaling, progressive_size, step_decay, warmup
from .shake import ShakeShake, shake_shake
from .winograd import winograd, winograd_share
from .winograd_conv import winograd_conv2d

__all__ = [
    "AuxiliaryHead",
    "Lars",
    "Muon",
    "ShakeShake",
    "WeightAverage",
    "alternating_flips",
    "balanced_weights",
    "color_jitter",
    "cosine_decay",
    "crop_boxes",
    "cutmix",
    "distillation_loss",
    "dropout",
    "ema_decay",
    "ema_update",
    "fit_head",
    "flip",
    "freeze",
    "he_init",
    "learning_rate",
    "linear_scaling",
    "mixup",
    "no_bias_decay",
    "orthogonalize",
    "pca_noise",
    "progressive_size",
    "random_erasing",
    "random_flips",
    "random_resized_crop",
    "resample",
    "shake_shake",
    "shift_boxes",
    "smooth_labels",
    "split_after",
    "step_decay",
    "stochastic_depth",
    "trivial_augment",
    "warmup",
    "whiten",
    "winograd",
    "winograd_conv2d",
    "winograd_share",
    "xavier_init",
    "zero_gamma",
]
