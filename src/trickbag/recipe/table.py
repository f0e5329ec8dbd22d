"""The table of tricks: how each is switched on and off, and what it needs around it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Trick:
    option: str
    on: Any
    off: Any
    needs: dict[str, Any] = field(default_factory=dict)
    speed_only: bool = False  # It must leave the result as it is.


_SCRATCH, _PRETRAINED = {"pretrained": False}, {"pretrained": True}
_SHAKE = {"model": "shake26_2x32d"}
A_RUN = "RUN"  # Stands for a run folder that only the caller can supply.

TRICKS: dict[str, Trick] = {
    "large-batch": Trick("batch_size", 1024, 256),
    "gradient-accumulation": Trick("accumulate", 2, 1),
    "warm-up": Trick("warmup_epochs", 1, 0),
    "zero-gamma": Trick("zero_gamma", True, False, _SCRATCH | {"model": "resnet10t"}),
    "no-bias-decay": Trick("bias_decay", False, True),
    "float16": Trick("precision", "float16", "float32"),
    "bfloat16": Trick("precision", "bfloat16", "float32"),
    "xavier": Trick("init", "xavier", "default", _SCRATCH),
    "nesterov": Trick("optimizer", "nesterov", "sgd"),
    "lars": Trick("optimizer", "lars", "sgd"),
    "adamw": Trick("optimizer", "adamw", "sgd"),
    "muon": Trick("optimizer", "muon", "adamw"),
    "step-decay": Trick("schedule", "step", "constant"),
    "cosine-decay": Trick("schedule", "cosine", "step"),
    "resnet-b": Trick("model", "resnet50b", "resnet50a", _SCRATCH),
    "resnet-c": Trick("model", "resnet50c", "resnet50b", _SCRATCH),
    "resnet-d": Trick("model", "resnet50d", "resnet50c", _SCRATCH),
    "label-smoothing": Trick("label_smoothing", 0.1, 0),
    "distillation": Trick("teacher", A_RUN, None),
    "mixup": Trick("mixup", 0.2, 0),
    "cutmix": Trick("cutmix", 1, 0),
    "dropout": Trick("dropout", 0.2, 0),
    "stochastic-depth": Trick("stochastic_depth", 0.2, 0),
    "shake-shake": Trick("shake_forward", "shake", "even", _SHAKE),
    "shake-backward": Trick("shake_backward", "shake", "even", _SHAKE),
    "shake-per-image": Trick("shake_level", "image", "batch", _SHAKE),
    "ema": Trick("ema", True, False),
    "flip": Trick("flip", True, False),
    "alternate-flips": Trick("alternate_flips", True, False, {"flip": True}),
    "aux-head": Trick("aux_head", True, False, {"flip": True}),
    "random-crop": Trick("crop", True, False),
    "shift": Trick("shift", 0.125, 0, {"crop_area": 0.5}),
    "color-jitter": Trick("color_jitter", 0.4, 0),
    "pca-noise": Trick("pca_noise", 0.1, 0),
    "trivial-augment": Trick("trivial_augment", True, False),
    "random-erasing": Trick("random_erasing", 0.25, 0),
    "class-balance": Trick("balance", 1, 0),
    "acnet": Trick("reparam", "acnet", "none"),
    "repvgg": Trick("reparam", "repvgg", "none"),
    "qarepvgg": Trick("reparam", "qarepvgg", "none"),
    "small-stem": Trick("small_stem", True, False, _SCRATCH),
    "whitening": Trick("whiten", True, False, _SCRATCH),
    "progressive-resizing": Trick("start_size", 0.5, 1),
    "freezing": Trick("freeze", 3, 0, _PRETRAINED),
    "head-fit": Trick("fit_head", True, False, _PRETRAINED),
    "winograd": Trick("winograd", True, False, {"model": "sprint64", "size": 48}, speed_only=True),
    "compile": Trick("compile", True, False, speed_only=True),
    "feature-cache": Trick("cache_features", True, False, _PRETRAINED | {"freeze": 3, "crop": False}, True),
}
