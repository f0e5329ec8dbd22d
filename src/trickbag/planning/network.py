"""The network that a run starts with, and the options that depend on what it can do."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from .. import tricks
from ..errors import InputError
from ..models import create_model, traits
from ..models.multi_depth import MultiDepth, is_chain
from ..models.spec import ModelSpec, add_branches
from ..models.structure import heads, shrink_stem, stages
from ..randomness import torch_seed
from ..recipe import Draft, Recipe
from ..recipe.options import spell
from .start import Start

_SMALL_STEM_BELOW = 64


class InitialNetwork(NamedTuple):
    model: nn.Module
    kept_rows: int  # How many classes have a trained row in its head.
    unsupported: dict[str, tuple[Any, str]]  # For each option that has no effect on it, the plain value and why.


def initial_network(spec: ModelSpec, recipe: Recipe, start: Start | None, classes: list[str]) -> InitialNetwork:
    """The same arguments give the same weights. A backbone has no classes."""
    name, unsupported = spec.name, dict[str, tuple[Any, str]]()
    torch.manual_seed(torch_seed(recipe.seed, "weights"))
    model = _create(recipe, name, max(2, len(classes)), download=recipe.pretrained and start is None)
    if not any(isinstance(module, DropPath) and module.drop_prob for module in model.modules()):
        unsupported["stochastic_depth"] = 0.0, f"{name} has no branches that can be dropped"
    if spec.small_stem and (traits(name).sized or not shrink_stem(model)):
        unsupported["small_stem"] = False, f"the stem of {name} has no halving to spare"
    if spec.depth:
        model = _cut(model, spec, recipe.size, max(2, len(classes)))
    if recipe.pretrained and classes:
        _shrink_new_head(model)

    trained_branches, kept_rows = start.spec.reparam if start and start.spec else "none", 0
    if start:
        model = add_branches(model, trained_branches)
        kept_rows = start.load_into(model, name, classes)
    if not recipe.pretrained and not _initialize(model, recipe):
        unsupported["zero_gamma"] = False, f"{name} has no residual block that ends in a norm"
    if trained_branches == "none":
        model = add_branches(model, spec.reparam, fresh=not recipe.pretrained)

    blocks = [module for module in model.modules() if isinstance(module, tricks.ShakeShake)]
    for block in blocks:
        vars(block).update(
            forward_mode=recipe.shake_forward, backward_mode=recipe.shake_backward, level=recipe.shake_level
        )
    for option in () if blocks else ("shake_forward", "shake_backward", "shake_level"):
        unsupported[option] = None, f"{name} is not a Shake-Shake network"
    return InitialNetwork(model, kept_rows, unsupported)


def settle_network(
    draft: Draft, name: str, start: Start | None, classes: list[str]
) -> tuple[InitialNetwork, ModelSpec]:
    """Build the network with all that is wanted of it, and withdraw the options that it does not support."""
    spec = start.spec if start and start.spec else ModelSpec(name, traits(name).mean, traits(name).std)
    if spec.small_stem:
        draft.force("small_stem", True, "the weights were trained with it", overridden_by="model")
    if spec.reparam != "none":
        draft.force("reparam", spec.reparam, "the weights have their own branches", overridden_by="model")
    if spec.depth:
        draft.force("depth", spec.depth, "the weights were trained with it", overridden_by="model")
    elif start and start.spec:
        draft.force("depth", None, "the weights have a head of another kind", overridden_by="model")
    draft.suggest(small_stem=not draft.pretrained and min(draft.size) < _SMALL_STEM_BELOW, zero_gamma=True)
    spec = replace(spec, small_stem=draft.small_stem, reparam=draft.reparam, head=None, depth=draft.depth)
    network = initial_network(spec, draft.recipe(), start, classes)
    for option, (plain, because) in network.unsupported.items():
        draft.force(option, plain, because, overridden_by="model")
    return network, replace(spec, small_stem=draft.small_stem)


def _create(recipe: Recipe, name: str, class_count: int, download: bool) -> nn.Module:
    def create(**arguments: Any) -> nn.Module:
        try:
            return create_model(name, class_count, size=recipe.size, pretrained=download, **arguments)
        except InputError:
            raise
        except (ValueError, AssertionError) as error:
            raise InputError(f"{name} cannot be built at {spell('size', recipe.size)}: {error}") from None

    try:  # Also at a rate of 0, since some networks have another by default.
        return create(drop_path_rate=recipe.stochastic_depth)
    except TypeError:
        return create()


def _cut(model: nn.Module, spec: ModelSpec, size: tuple[int, int], class_count: int) -> nn.Module:
    assert spec.depth
    if spec.depth > len(stages(model)):
        raise InputError(f"--depth {spec.depth} cannot apply: {spec.name} has {len(stages(model))} stages.")
    if not is_chain(model, spec.depth, size):
        raise InputError(f"--depth {spec.depth} cannot apply: {spec.name} cannot be cut there at this size.")
    return MultiDepth(model, spec.depth, class_count)


def _initialize(model: nn.Module, recipe: Recipe) -> bool:
    """For training from scratch. False if zero gamma was wanted, and found nothing to act on."""
    # timm builds many networks with their last gammas at zero already, which shows where they are.
    for scale in [] if recipe.zero_gamma else _zeroed_scales(model):
        nn.init.ones_(scale)
    is_done = not recipe.zero_gamma or bool(tricks.zero_gamma(model) or _zeroed_scales(model))
    if recipe.init != "default":
        {"xavier": tricks.xavier_init, "he": tricks.he_init}[recipe.init](model)
    return is_done


@torch.no_grad()
def _shrink_new_head(model: nn.Module) -> None:
    """MobileNet and its kin draw a head by the number of classes. With few, its noise drowns a short fine-tuning."""
    for head in heads(model):
        weight = head.get_parameter("weight")
        if (spread := weight.std() * weight[0].numel() ** 0.5) > 1:
            weight.div_(2 * spread)


def _zeroed_scales(model: nn.Module) -> list[Tensor]:
    """A weight of rank 1 is a norm's scale, whatever the kind of norm."""
    weights = (getattr(module, "weight", None) for module in model.modules())
    return [weight for weight in weights if isinstance(weight, Tensor) and weight.ndim == 1 and not weight.any()]
