"""Named recipes. The papers' presets leave nothing to the planner that the paper settles."""

from typing import Any

# Each preset's `lr` belongs to its `batch_size`, and is scaled linearly when the batch is another.
_AS_IN_A_PAPER: dict[str, Any] = {
    "pretrained": False,
    "small_stem": False,
    "zero_gamma": False,
    "whiten": False,
    "start_size": 1.0,
    "balance": 0.0,
    "momentum": 0.9,
    "weight_decay": 1e-4,
    "warmup_epochs": 0.0,
    "ema": False,
    "label_smoothing": 0.0,
    "mixup": 0.0,
    "flip": True,
    "alternate_flips": False,
    "crop": True,
    "trivial_augment": False,
    "precision": "float32",
}
_IMAGENET = _AS_IN_A_PAPER | {
    "size": (224, 224),
    "resize": "crop",
    "crop_fraction": 0.875,
    "crop_area": 0.08,
    "shift": 0.0,
    "epochs": 120.0,
    "batch_size": 256,
    "lr": 0.1,
}
_BASELINE = _IMAGENET | {
    "model": "resnet50a",
    "init": "xavier",
    "optimizer": "nesterov",
    "schedule": "step",
    "bias_decay": True,
    "color_jitter": 0.4,
    "pca_noise": 0.1,
}
_EFFICIENT = _BASELINE | {
    "batch_size": 1024,
    "lr": 0.4,
    "warmup_epochs": 5.0,
    "zero_gamma": True,
    "bias_decay": False,
    "precision": "float16",
}

PRESETS: dict[str, dict[str, Any]] = {
    "auto": {},
    "baseline": _BASELINE,
    "efficient": _EFFICIENT,
    "bag-of-tricks": _EFFICIENT
    | {
        "model": "resnet50d",
        "schedule": "cosine",
        "label_smoothing": 0.1,
        "mixup": 0.2,
        "epochs": 200.0,
        "temperature": 20.0,
    },
    "repvgg": _IMAGENET | {"model": "repvgg_a0", "optimizer": "sgd", "schedule": "cosine", "bias_decay": False},
    "shake-shake": _AS_IN_A_PAPER
    | {
        "model": "shake26_2x32d",
        "size": (32, 32),
        "crop_area": 1.0,
        "shift": 0.125,
        "epochs": 1800.0,
        "batch_size": 128,
        "lr": 0.2,
        "optimizer": "nesterov",
        "schedule": "cosine",
        "bias_decay": True,
    },
}
