"""The recipe: the only place where an option is declared."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from types import UnionType
from typing import Any

from ..errors import InputError, did_you_mean
from ..tasks import DEFAULT_TASK, TASKS
from .kinds import DEVICE, DURATION, PACE, SIZE, SWITCH, Kind, choice, names, number, one_of, text, whole

NETWORK, INPUT, OPTIMISATION = "network", "input", "optimisation"
REGULARISATION, AUGMENTATION, MACHINE = "regularisation", "augmentation", "machine"


@dataclass(frozen=True)
class Option:
    group: str
    kind: Kind
    help: str


def _option(plain: Any, group: str, kind: Kind, help: str) -> Any:
    return field(default=plain, metadata={"option": Option(group, kind, help)})


@dataclass(frozen=True)
class Recipe:
    """Every option of a run, resolved. None marks an option that has nothing to act on in this run.

    The values written here are plain training with no trick. A run's defaults come from the planner.
    """

    task: str = _option(DEFAULT_TASK, NETWORK, one_of(TASKS), "By default, what the data's layout shows.")
    model: str | None = _option(
        "", NETWORK, text("NAME|RUN"), "Any timm network, one of trickbag's, or a run folder to start from."
    )
    backbone: str | None = _option(
        None, NETWORK, text("NAME|RUN"), "The network under a detector or a segmenter: a name, or any run folder."
    )
    head_width: int | None = _option(
        None, NETWORK, whole(8, 1024), "The channels of a detector's or a segmenter's pyramid and head."
    )
    output_stride: int | None = _option(
        None, NETWORK, whole(4, 64), "Dilate a segmenter's backbone to this stride: 8 as in the paper, 16, or 32."
    )
    weights: str | None = _option(None, NETWORK, text("FILE"), "A .safetensors file to start from.")
    pretrained: bool = _option(True, NETWORK, SWITCH, "Start from trained weights; on by default.")
    small_stem: bool = _option(False, NETWORK, SWITCH, "Downsample once less, for small images.")
    reparam: str = _option(
        "none",
        NETWORK,
        choice("none", "acnet", "repvgg", "qarepvgg"),
        "Train with extra branches, which export merges away.",
    )
    init: str = _option(
        "default", NETWORK, choice("default", "xavier", "he"), "How weights are drawn when training from scratch."
    )
    zero_gamma: bool = _option(False, NETWORK, SWITCH, "Start each residual block as the identity.")
    whiten: bool = _option(False, NETWORK, SWITCH, "Set the first conv to whiten the data's patches, and freeze it.")
    depth: int | None = _option(
        None, NETWORK, whole(1), "Cut the network after this many stages, and let the head read all of them."
    )
    freeze: int = _option(0, NETWORK, whole(0), "How many of the first stages keep their weights.")
    fit_head: bool = _option(False, NETWORK, SWITCH, "Fit the head to the pretrained features first.")

    size: tuple[int, int] = _option((224, 224), INPUT, SIZE, "The network's input size.")
    resize: str = _option(
        "crop", INPUT, choice("crop", "squash", "pad"), "How images of another shape are made to fit."
    )
    crop_fraction: float | None = _option(
        1.0, INPUT, number("[0.1, 1]"), "The share of the short side that prediction's centre crop keeps."
    )
    start_size: float = _option(1.0, INPUT, number("[0.1, 1]"), "The share of the size that training starts at.")
    val_fraction: float | None = _option(
        0.2, INPUT, number("(0, 1)"), "The share held out when the data has no validation split."
    )
    masks: str | None = _option(
        None, INPUT, text("DIR"), "The folder of masks, or a pattern such as *_mask.png, if an image has several."
    )
    group_column: tuple[str, ...] | None = _option(
        None, INPUT, names("NAME"), "A CSV column whose values keep images in one split, or none. May be repeated."
    )
    ignore: tuple[str, ...] | None = _option(
        None, INPUT, names("CLASS"), "A class to neither train on nor score. May be repeated."
    )
    balance: float = _option(0.0, INPUT, number("[0, 1]"), "Draw rare classes more often; 1 evens them out.")

    epochs: float = _option(1.0, OPTIMISATION, number("(0, 1000000]"), "Passes over the training images.")
    time: float | None = _option(None, OPTIMISATION, DURATION, "A budget for the whole command, in place of epochs.")
    pace: tuple[int, ...] | None = _option(
        None, OPTIMISATION, PACE, "The steps in each hundredth of the schedule; replays a run with --time."
    )
    cached_images: int | None = _option(
        None, OPTIMISATION, whole(2), "How many images' features there was time for; replays a run with --time."
    )
    batch_size: int = _option(128, OPTIMISATION, whole(2), "Images in each update of the weights.")
    accumulate: int = _option(1, OPTIMISATION, whole(1), "Micro-batches of gradient accumulation, to save memory.")
    optimizer: str = _option(
        "nesterov", OPTIMISATION, choice("sgd", "nesterov", "adamw", "muon", "lars"), "The update rule."
    )
    lr: float = _option(0.1, OPTIMISATION, number("(0, inf)"), "The peak learning rate; never rescaled.")
    head_lr: float | None = _option(
        None,
        OPTIMISATION,
        number("(0, inf)"),
        "The peak rate of a detector's or a segmenter's new layers, if not --lr.",
    )
    momentum: float = _option(0.9, OPTIMISATION, number("[0, 1)"), "Momentum, or AdamW's first beta.")
    schedule: str = _option(
        "cosine", OPTIMISATION, choice("cosine", "linear", "step", "constant"), "How the rate decays."
    )
    warmup_epochs: float = _option(0.0, OPTIMISATION, number("[0, inf)"), "Epochs of linearly rising rate.")
    weight_decay: float = _option(0.0, OPTIMISATION, number("[0, inf)"), "How strongly weights are pulled towards 0.")
    bias_decay: bool = _option(False, OPTIMISATION, SWITCH, "Decay biases and norm parameters too.")
    ema: bool = _option(False, OPTIMISATION, SWITCH, "Save a moving average of the weights.")
    seed: int = _option(0, OPTIMISATION, whole(0), "Decides every random draw, but not the split.")

    label_smoothing: float = _option(
        0.0, REGULARISATION, number("[0, 1)"), "The share of each target given to the other classes."
    )
    mixup: float = _option(
        0.0, REGULARISATION, number("[0, inf)"), "Blend pairs of images with this alpha, such as 0.2; 0 is off."
    )
    cutmix: float = _option(0.0, REGULARISATION, number("[0, inf)"), "The alpha of CutMix, such as 1; 0 is off.")
    dropout: float = _option(0.0, REGULARISATION, number("[0, 1)"), "The drop probability before the head.")
    stochastic_depth: float = _option(
        0.0, REGULARISATION, number("[0, 1)"), "The drop probability of the last residual branch."
    )
    teacher: str | None = _option(
        None, REGULARISATION, text("RUN"), "A run folder whose predictions the network also learns from."
    )
    temperature: float | None = _option(
        4.0, REGULARISATION, number("(0, inf)"), "How much the teacher's predictions are softened."
    )
    shake_forward: str | None = _option(
        "shake", REGULARISATION, choice("shake", "even"), "Shake-Shake's blend in the forward pass."
    )
    shake_backward: str | None = _option(
        "shake", REGULARISATION, choice("shake", "even", "keep"), "Shake-Shake's blend in the backward pass."
    )
    shake_level: str | None = _option(
        "image", REGULARISATION, choice("image", "batch"), "What shares one Shake-Shake draw."
    )

    flip: bool = _option(False, AUGMENTATION, SWITCH, "Mirror half of the images.")
    alternate_flips: bool = _option(False, AUGMENTATION, SWITCH, "Mirror each image in every second epoch.")
    crop: bool = _option(False, AUGMENTATION, SWITCH, "Random crops.")
    crop_area: float | None = _option(
        1.0, AUGMENTATION, number("(0, 1]"), "The least share of an image that a random crop keeps."
    )
    shift: float | None = _option(0.0, AUGMENTATION, number("[0, 1)"), "Move crops by up to this share of a side.")
    aux_head: bool = _option(
        False, AUGMENTATION, SWITCH, "Mirrored and cropped images train a spare head, so they cannot spoil a label."
    )
    color_jitter: float = _option(
        0.0, AUGMENTATION, number("[0, 1]"), "Vary brightness, contrast and saturation by up to this share."
    )
    pca_noise: float = _option(
        0.0, AUGMENTATION, number("[0, inf)"), "The standard deviation of PCA lighting noise, such as 0.1."
    )
    trivial_augment: bool = _option(False, AUGMENTATION, SWITCH, "One random operation on each image.")
    random_erasing: float = _option(0.0, AUGMENTATION, number("[0, 1]"), "The probability of painting out a box.")

    device: str = _option(
        "cpu", MACHINE, DEVICE, "Where to compute; by default a GPU if there is one, but the CPU for ONNX files."
    )
    precision: str = _option(
        "float32", MACHINE, choice("float32", "bfloat16", "float16"), "The type that training computes in."
    )
    cache_features: bool = _option(False, MACHINE, SWITCH, "Compute the frozen stages' output only once.")
    int8_features: bool = _option(False, MACHINE, SWITCH, "Compute frozen features with int8 linear layers, on a CPU.")
    winograd: bool = _option(False, MACHINE, SWITCH, "Fewer multiplications in 3x3 convs, in float32 on a CPU.")
    compile: bool = _option(False, MACHINE, SWITCH, "Compile the network; on CUDA, into CUDA graphs.")
    validate_every: int = _option(0, MACHINE, whole(0), "Epochs between scores in the history; 0 is at the end.")
    checkpoint_every: float | None = _option(
        None, MACHINE, DURATION, "The time between checkpoints; by default 20s, or 100 times a save if that is longer."
    )

    def settings(self) -> dict[str, Any]:
        """The options that repeat it, less the time budget."""
        return {name: value for name, value in vars(self).items() if value is not None and name != "time"}

    @classmethod
    def restore(cls, stored: Mapping[str, Any]) -> "Recipe":
        """From a run's files. They leave out what is None, and the options that are newer than they are."""
        absent: dict[str, Any] = {entry.name: None for entry in fields(cls) if isinstance(entry.type, UnionType)}
        return cls(**absent | parse_options(stored))


OPTIONS: dict[str, Option] = {entry.name: entry.metadata["option"] for entry in fields(Recipe)}
NAME_OR_RUN = ("model", "backbone")
PATHS = (*NAME_OR_RUN, "weights", "teacher")
READING = ("task", "masks", "group_column", "ignore")  # They say how the data is read.
MAY_CHANGE = ("device", "accumulate", "checkpoint_every")  # When a run is resumed, perhaps on another machine.
STUDY_MAY_CHANGE = ("device", "checkpoint_every")  # Batch norm sees accumulation, and arms must stay comparable.

# What other tools call our options, where the spelling alone would not lead to them.
_OUR_NAMES = {
    **dict.fromkeys(("learning_rate", "lr0"), "lr"),
    **dict.fromkeys(("imgsz", "img_size", "image_size", "input_size", "resolution"), "size"),
    **dict.fromkeys(("arch", "architecture", "network"), "model"),
    **dict.fromkeys(("amp", "fp16", "bf16", "dtype"), "precision"),
    **dict.fromkeys(("gpu", "cuda", "cpu"), "device"),
    **dict.fromkeys(("output", "output_dir", "name", "o"), "out"),
    "wd": "weight_decay",
    "opt": "optimizer",
    "drop_path": "stochastic_depth",
    "config": "recipe",
}


def our_name(written: str) -> str:
    name = written.lstrip("-").lower().replace("-", "_")
    return _OUR_NAMES.get(name, name)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def spell(name: str, value: Any) -> str:
    """An option with its value, as typed in a shell."""
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    if name == "pace":
        return flag(name)
    if OPTIONS[name].kind is DURATION:
        return f"{flag(name)} {value:g}s"
    if OPTIONS[name].kind.repeats:
        return " ".join(f"{flag(name)} {each}" for each in value)
    if isinstance(value, tuple):
        value = value[0] if value[0] == value[1] else f"{value[0]}x{value[1]}"
    return f"{flag(name)} {value:g}" if isinstance(value, float) else f"{flag(name)} {value}"


def parse_option(name: str, value: Any) -> Any:
    if name not in OPTIONS:
        raise InputError(f"There is no option named {name!r}.{did_you_mean(our_name(name), OPTIONS)}")
    kind = OPTIONS[name].kind
    try:
        return kind.parse(value)
    except (ValueError, TypeError, KeyError, OverflowError):
        hint = did_you_mean(str(value), kind.choices)
        raise InputError(f"{flag(name)} must be {kind.expects}, not {reprlib.repr(value)}.{hint}") from None


def parse_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Check and convert each value, and leave out those that are None."""
    return {
        name: parse_option(name, value) for name, value in values.items() if value is not None or name not in OPTIONS
    }
