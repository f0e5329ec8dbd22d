"""Build the network that a run starts with."""

from dataclasses import replace
from typing import Any

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from .. import tricks
from ..errors import InputError
from ..models import create_model, traits
from ..models.spec import ModelSpec, add_branches
from ..models.structure import heads, shrink_stem
from ..randomness import torch_seed
from ..recipe import Choices
from ..recipe.options import spell
from .start import Start

_SMALL_STEM_BELOW = 64


def build_network(
    choices: Choices, name: str, start: Start | None, classes: list[str]
) -> tuple[nn.Module, ModelSpec, int]:
    """The network, its spec, and how many classes have a trained row in its head. A backbone has no classes."""
    known = traits(name)
    spec = start.spec if start and start.spec else ModelSpec(name, known.mean, known.std)
    torch.manual_seed(torch_seed(choices["seed"], "weights"))
    model = _create(choices, name, max(2, len(classes)), download=choices["pretrained"] and start is None)

    if spec.small_stem:
        choices.force("small_stem", True, "the weights were trained with it", overridden_by="model")
    wants_small_stem = not choices["pretrained"] and min(choices["size"]) < _SMALL_STEM_BELOW
    if choices.values.get("small_stem", wants_small_stem):
        if not known.sized and shrink_stem(model):
            choices.suggest(small_stem=True)
        else:
            choices.force("small_stem", False, f"the stem of {name} has no halving to spare", overridden_by="model")

    if choices["pretrained"] and classes:
        _calm_new_head(model)
    kept_rows = 0
    if start:
        model = add_branches(model, spec.reparam)
        kept_rows = start.load_into(model, name, classes)
    if spec.reparam != "none":
        choices.force("reparam", spec.reparam, "the weights have their own branches", overridden_by="model")
    else:
        _initialize(choices, name, model)
        model = add_branches(model, choices["reparam"], fresh=not choices["pretrained"])
    _set_shake(choices, name, model)
    return model, replace(spec, small_stem=choices["small_stem"], reparam=choices["reparam"]), kept_rows


def _create(choices: Choices, name: str, class_count: int, download: bool) -> nn.Module:
    def create(**arguments: Any) -> nn.Module:
        try:
            return create_model(name, class_count, size=choices["size"], **arguments)
        except InputError:
            raise
        except (ValueError, AssertionError) as error:
            raise InputError(f"{name} cannot be built at {spell('size', choices['size'])}: {error}") from None

    rate = choices["stochastic_depth"]
    try:  # Also at a rate of 0, since some networks have another by default.
        model = create(pretrained=download, drop_path_rate=rate)
    except TypeError:
        model = create(pretrained=download)
    if not any(isinstance(module, DropPath) and module.drop_prob for module in model.modules()):
        choices.force("stochastic_depth", 0.0, f"{name} has no branches that can be dropped", overridden_by="model")
    return model


@torch.no_grad()
def _calm_new_head(model: nn.Module) -> None:
    """MobileNet and its kin draw a head by the number of classes. With few, its noise drowns a short fine-tuning."""
    for head in heads(model):
        weight = head.get_parameter("weight")
        if (spread := weight.std() * weight[0].numel() ** 0.5) > 1:
            weight.div_(2 * spread)


def _initialize(choices: Choices, name: str, model: nn.Module) -> None:
    if choices["pretrained"]:
        return
    # timm builds many networks with their last gammas at zero already, which shows where they are.
    if not choices.values.get("zero_gamma", True):
        for scale in _zeroed_scales(model):
            nn.init.ones_(scale)
    elif tricks.zero_gamma(model) or _zeroed_scales(model):
        choices.suggest(zero_gamma=True)
    else:
        choices.force("zero_gamma", False, f"{name} has no residual block that ends in a norm", overridden_by="model")
    if choices["init"] != "default":
        {"xavier": tricks.xavier_init, "he": tricks.he_init}[choices["init"]](model)


def _zeroed_scales(model: nn.Module) -> list[Tensor]:
    """A weight of rank 1 is a norm's scale, whatever the kind of norm."""
    weights = (getattr(module, "weight", None) for module in model.modules())
    return [weight for weight in weights if isinstance(weight, Tensor) and weight.ndim == 1 and not weight.any()]


def _set_shake(choices: Choices, name: str, model: nn.Module) -> None:
    blocks = [module for module in model.modules() if isinstance(module, tricks.ShakeShake)]
    for option in () if blocks else ("shake_forward", "shake_backward", "shake_level"):
        choices.force(option, None, f"{name} is not a Shake-Shake network", overridden_by="model")
    for block in blocks:
        block.forward_mode, block.backward_mode = choices["shake_forward"], choices["shake_backward"]
        block.level = choices["shake_level"]
