"""Options that depend on each other, on the network or on the hardware."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import InputError, is_out_of_memory
from ..hardware import Hardware
from ..models import traits
from ..models.structure import Cost, first_convs, measure
from ..recipe import Draft
from ..recipe.options import spell
from ..recipe.request import DATA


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


def settle_dependent_options(draft: Draft, crops_lose_labels: bool = True) -> None:
    if draft.teacher:
        draft.values["teacher"] = str(Path(draft.teacher).expanduser().resolve())
    else:
        draft.force("temperature", None, "there is no --teacher")
    if not draft.flip:
        draft.force("alternate_flips", False, "flips are off", overridden_by="flip")
    if draft.crop and draft.crop_area == 1 and draft.shift == 0:
        last = "shift" if "shift" in draft.options else "crop_area"
        draft.force("crop", False, "with --crop-area 1 and --shift 0 there is nothing to draw", overridden_by=last)
    elif not draft.crop:
        for option, nothing in (("crop_area", 1), ("shift", 0)):
            if getattr(draft, option) != nothing:
                draft.force(option, None, "random crops are off", overridden_by="crop")
        asked = draft.options
        if asked.get("crop") is False and draft.resize == "crop" and not asked.keys() & {"resize", "crop_fraction"}:
            draft.force("resize", "squash", "--no-crop keeps the edges", overridden_by="crop")
    if not draft.crop:
        draft.values |= {"crop_area": None, "shift": None}
    if not draft.flip and not (draft.crop and crops_lose_labels):
        switched_off = "flip" if "flip" in draft.options else "crop"
        draft.force("aux_head", False, "no image is mirrored or loses a part", overridden_by=switched_off)
    if draft.resize != "crop":
        overriding = "resize" if "resize" in draft.options else "crop"
        draft.force("crop_fraction", None, f"--resize {draft.resize} keeps the whole image", overridden_by=overriding)
    if not draft.weight_decay:
        draft.force("bias_decay", False, "the weight decay is 0", overridden_by="weight_decay")
    if draft.optimizer == "nesterov" and not draft.momentum:
        draft.force("optimizer", "sgd", "the momentum is 0", overridden_by="momentum")


def training_precision(given: Mapping[str, Any], preset: Mapping[str, Any], hardware: Hardware) -> str:
    wanted = preset.get("precision", hardware.fast_precision)
    return given.get("precision", hardware.fast_precision if wanted == "float16" and not hardware.is_gpu else wanted)


def refuse_options(draft: Draft, plain: Mapping[str, tuple[Any, str]]) -> None:
    """For each option that a task has no use for, its plain value and the reason."""
    for option, (value, because) in plain.items():
        draft.force(option, value, because, overridden_by=DATA)


def settle_machine(draft: Draft, hardware: Hardware) -> None:
    draft.values["device"] = str(hardware.device)
    draft.force("precision", training_precision(draft.given, draft.preset, hardware), "it is slow on a CPU")
    draft.suggest(validate_every=int(hardware.is_gpu and not draft.time))
    if hardware.is_gpu or draft.precision != "float32":
        cause = "device" if hardware.is_gpu else "precision"
        draft.force("winograd", False, "it is for float32 on a CPU", overridden_by=cause)
    elif draft.compile:
        draft.force("winograd", False, "the compiler brings its own convolutions", overridden_by="compile")
    draft.suggest(winograd=True)
