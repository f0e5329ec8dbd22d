"""Options that depend on each other, on the network or on the hardware."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from .. import tricks
from ..errors import InputError, is_out_of_memory
from ..hardware import Hardware
from ..models import traits
from ..models.structure import Cost, first_convs, measure, stages
from ..recipe import Choices
from ..recipe.options import spell
from .budget import Budget
from .survey import Survey

_WORK_THAT_REPAYS_COMPILING = 2e16
_CHANGE_PIXELS = (
    "crop",
    "color_jitter",
    "pca_noise",
    "trivial_augment",
    "random_erasing",
    "mixup",
    "cutmix",
)


def check_size(model: nn.Module, name: str, size: tuple[int, int], cost_of: Callable[..., Cost] = measure) -> Cost:
    """Running the network shows whether it takes the size, and also what it costs."""
    try:
        cost = cost_of(model, size)
    except (RuntimeError, AssertionError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        usual = spell("size", traits(name).size)
        raise InputError(f"{name} cannot take images of {size[0]}x{size[1]} pixels. Try {usual}.") from error
    for conv in first_convs(model) if traits(name).sized else []:
        if conv.kernel_size == conv.stride and any(side % patch for side, patch in zip(size, conv.stride, strict=True)):
            raise InputError(f"{name} would not see the edges: --size must be a multiple of {conv.stride[0]}.")
    return cost


def check_start_size(choices: Choices, model: nn.Module, name: str) -> None:
    sizes = {tricks.progressive_size(done / 10, choices["size"], choices["start_size"]) for done in range(10)}
    try:
        for size in sizes:
            check_size(model, name, size)
    except InputError:
        choices.force("start_size", 1.0, f"{name} cannot take the smaller sizes", overridden_by="model")


def settle_dependent_options(choices: Choices) -> None:
    if choices["teacher"]:
        choices.values["teacher"] = str(Path(choices["teacher"]).expanduser().resolve())
    else:
        choices.force("temperature", None, "there is no --teacher")
    if not choices["flip"]:
        choices.force("alternate_flips", False, "flips are off", overridden_by="flip")
    if choices["crop"] and choices["crop_area"] == 1 and choices["shift"] == 0:
        last = "shift" if "shift" in choices.options else "crop_area"
        choices.force("crop", False, "with --crop-area 1 and --shift 0 there is nothing to draw", overridden_by=last)
    elif not choices["crop"]:
        for option, nothing in (("crop_area", 1), ("shift", 0)):
            if choices[option] != nothing:
                choices.force(option, None, "random crops are off", overridden_by="crop")
        asked = choices.options
        if (
            asked.get("crop") is False
            and choices["resize"] == "crop"
            and not asked.keys() & {"resize", "crop_fraction"}
        ):
            choices.force("resize", "squash", "--no-crop keeps the edges", overridden_by="crop")
    if not choices["crop"]:
        choices.values |= {"crop_area": None, "shift": None}
    if not choices["flip"] and not (choices["crop"] and choices["task"] == "classify"):
        switched_off = "flip" if "flip" in choices.options else "crop"
        choices.force("aux_head", False, "no image is mirrored or loses a part", overridden_by=switched_off)
    if choices["resize"] != "crop":
        overriding = "resize" if "resize" in choices.options else "crop"
        choices.force(
            "crop_fraction",
            None,
            f"--resize {choices['resize']} keeps the whole image",
            overridden_by=overriding,
        )
    if not choices["weight_decay"]:
        choices.force("bias_decay", False, "the weight decay is 0", overridden_by="weight_decay")
    if choices["optimizer"] == "nesterov" and not choices["momentum"]:
        choices.force("optimizer", "sgd", "the momentum is 0", overridden_by="momentum")


def settle_machine(choices: Choices, hardware: Hardware) -> None:
    choices.values["device"] = str(hardware.device)
    if choices["precision"] == "float16" and not hardware.is_gpu and "precision" not in choices.given:
        choices.force("precision", hardware.fast_precision, "it is slow on a CPU")
    choices.suggest(precision=hardware.fast_precision, validate_every=int(hardware.is_gpu and not choices["time"]))
    if hardware.is_gpu or choices["precision"] != "float32":
        choices.force(
            "winograd", False, "it is for float32 on a CPU", overridden_by="device" if hardware.is_gpu else "precision"
        )
    elif choices["compile"]:
        choices.force("winograd", False, "the compiler brings its own convolutions", overridden_by="compile")
    choices.suggest(winograd=True)


def settle_compilation(choices: Choices, budget: Budget, cost: Cost) -> None:
    if choices["dropout"]:
        choices.force("compile", False, "dropout's own random stream cannot be compiled", overridden_by="dropout")
    # Compiling takes about a minute for each size. On a CPU it gains nothing, and under --time it is not planned for.
    is_long = choices["epochs"] * budget.data.images * cost.multiply_adds > _WORK_THAT_REPAYS_COMPILING
    choices.suggest(compile=is_long and choices["device"].startswith("cuda") and not choices["time"])


def settle_feature_cache(choices: Choices, model: nn.Module, cost: Cost, data: Survey, hardware: Hardware) -> None:
    if not choices.values.get("cache_features", True):
        return
    varying = [name for name in (*_CHANGE_PIXELS, "teacher") if choices[name]]
    varying += ["start_size"] * (choices["start_size"] < 1)
    if not choices["freeze"]:
        choices.force("cache_features", False, "no stage is frozen", overridden_by="freeze")
    elif varying:
        because = f"{spell(varying[0], choices[varying[0]])} needs the images in every step"
        choices.force("cache_features", False, because, overridden_by=varying[0])
    elif not _splits_exactly(model, stages(model)[choices["freeze"] - 1], choices["size"]):
        choices.force("cache_features", False, "the network cannot be cut there", overridden_by="model")
    else:
        sides = 2 if choices["flip"] else 1
        value_bytes = 4 if choices["precision"] == "float32" else 2
        needed = sides * data.images * cost.stage_outputs[choices["freeze"]] * value_bytes
        repays = choices["epochs"] + choices["fit_head"] > sides
        choices.suggest(cache_features=repays and needed <= hardware.activation_memory / 2)


@torch.no_grad()
def _splits_exactly(model: nn.Module, last: str, size: tuple[int, int]) -> bool:
    front, back = tricks.split_after(model.eval(), last)
    probe = torch.linspace(-2, 2, 3 * size[0] * size[1]).mul(97).sin().view(1, 3, *size)
    try:
        return torch.allclose(back(front(probe).clone()), model(probe), rtol=1e-4, atol=1e-6)
    except Exception:  # Whatever the network's own code makes of an input that it did not expect.
        return False
