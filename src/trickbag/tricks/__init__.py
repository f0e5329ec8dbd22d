"""Each training trick alone, for use in any PyTorch loop.

Images are float batches of shape (N, 3, H, W) from 0 to 1. Random tricks take a NumPy generator as `rng`;
without one they follow `torch.manual_seed`.
"""

from timm.layers import drop_path as stochastic_depth
from timm.optim import Lars

from .auxiliary_head import AuxiliaryHead
from .balance import balanced_weights
from .color import color_jitter, pca_noise
from .crop import crop_boxes, random_resized_crop, resample, shift_boxes
from .distillation import distillation_loss
from .dropout import dropout
from .ema import WeightAverage, ema_decay, ema_update
from .erasing import random_erasing
from .flip import alternating_flips, flip, random_flips
from .freeze import freeze, split_after
from .head_fit import fit_head
from .initialization import he_init, xavier_init
from .mixing import cutmix, mixup
from .muon import Muon, orthogonalize
from .progressive import progressive_size
from .schedules import cosine_decay, learning_rate, linear_scaling, step_decay, warmup
from .shake import ShakeShake, shake_shake
from .smoothing import smooth_labels
from .trivial_augment import trivial_augment
from .weight_decay import no_bias_decay
from .whitening import whiten
from .winograd import winograd, winograd_share
from .winograd_conv import winograd_conv2d
from .zero_gamma import zero_gamma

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
