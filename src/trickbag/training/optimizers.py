"""The recipe's update rule."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from .. import tricks
from ..models.structure import heads
from ..recipe import Recipe

_MIN_LOSS_SCALE = 1.0


def make_optimizers(
    model: nn.Module, recipe: Recipe, backbone: nn.Module | None = None, auxiliary: nn.Module | None = None
) -> list[Optimizer]:
    """Every trained parameter is in exactly one group. A group's `rate` is its multiple of the recipe's.

    An `auxiliary` head is trained as the model's own head is.
    """
    body = set((model if backbone is None else backbone).parameters())
    # Muon teaches new layers fastest, but on a pretrained backbone it costs more than it gains.
    no_muon = replace(recipe, optimizer="adamw") if recipe.optimizer == "muon" else recipe
    optimizers = (
        _at_the_heads_rate(_optimizers(model, recipe, {*model.parameters()} - body), recipe) if backbone else []
    )
    if any(parameter.requires_grad for parameter in body):
        optimizers += _optimizers(model, no_muon if backbone and recipe.pretrained else recipe, body)
    if auxiliary:
        optimizers += _at_the_heads_rate(_optimizers(auxiliary, no_muon, set(auxiliary.parameters())), recipe)
    return optimizers


def _at_the_heads_rate(optimizers: list[Optimizer], recipe: Recipe) -> list[Optimizer]:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["rate"] = (recipe.head_lr or recipe.lr) / recipe.lr
    return optimizers


def _optimizers(model: nn.Module, recipe: Recipe, among: set[nn.Parameter]) -> list[Optimizer]:
    """One optimiser, or with Muon two."""
    kernels, vectors = tricks.no_bias_decay(model, recipe.weight_decay)
    for group in (kernels, vectors):
        group["params"] = [parameter for parameter in group["params"] if parameter in among]
    if recipe.bias_decay:
        vectors["weight_decay"] = recipe.weight_decay
    groups = [kernels, vectors]
    fused = recipe.device != "mps"  # In torch 2.10, MPS's fused steps do not skip gradients that are not finite.
    lr, momentum = recipe.lr, recipe.momentum
    if recipe.optimizer in ("sgd", "nesterov"):
        nesterov = recipe.optimizer == "nesterov" and momentum > 0
        return [SGD(groups, lr, momentum, nesterov=nesterov, fused=fused)]
    if recipe.optimizer == "lars":
        # A layer without decay is still scaled; biases and norms only when they are decayed.
        return [tricks.Lars([kernels | {"always_adapt": True}, vectors], lr, momentum)]
    optimizers: list[Optimizer] = []
    if recipe.optimizer == "muon":
        head = {parameter for layer in heads(model) for parameter in layer.parameters()}
        hidden = [parameter for parameter in kernels["params"] if parameter not in head]
        kernels["params"] = [parameter for parameter in kernels["params"] if parameter in head]
        if hidden:
            optimizers.append(tricks.Muon(hidden, lr, momentum, recipe.weight_decay))
    return [*optimizers, AdamW(groups, lr, betas=(momentum, 0.999), fused=fused)]


def optimizer_tensors(optimizers: list[Optimizer]) -> Iterator[tuple[str, Tensor]]:
    for number, optimizer in enumerate(optimizers):
        for place, state in optimizer.state_dict()["state"].items():
            yield from ((f"{number}/{place}/{name}", value) for name, value in state.items() if value is not None)


def load_optimizers(optimizers: list[Optimizer], tensors: dict[str, Tensor]) -> None:
    parameters = [[weight for group in each.param_groups for weight in group["params"]] for each in optimizers]
    states = [optimizer.state_dict() for optimizer in optimizers]
    for key, tensor in tensors.items():
        number, place, name = key.split("/")
        parameter = parameters[int(number)][int(place)]
        # A fused step walks memory, and would mix up the values of a state that is not laid out as its parameter is.
        laid_out = tensor if name == "step" else torch.empty_like(parameter).copy_(tensor)
        states[int(number)]["state"].setdefault(int(place), {})[name] = laid_out
    for optimizer, state in zip(optimizers, states, strict=True):
        optimizer.load_state_dict(state)


def make_scaler(recipe: Recipe, device: torch.device) -> torch.amp.GradScaler:
    """It skips a step whose gradients are not finite, in every precision; only float16 needs its scaling."""
    if recipe.precision == "float16":
        # From the usual 2^16, a short run would lose its first steps to overflow.
        return torch.amp.GradScaler(device.type, init_scale=2.0**10, growth_interval=500)
    return torch.amp.GradScaler(device.type, init_scale=_MIN_LOSS_SCALE, growth_interval=2**30)


def update_loss_scale(scaler: torch.amp.GradScaler, loss: Tensor) -> Tensor:
    """Update the scale, but not below its floor: halved without end, it reaches 0 and unscaling gives NaN.

    Returns `loss`, or NaN if the step was skipped at the floor, so that the history counts it as a failure.
    """
    scaler.update()
    scale = scaler.scale(loss.new_ones(()))  # Unlike `get_scale`, this does not wait for the device.
    scaler.update(scale.clamp(min=_MIN_LOSS_SCALE))
    return loss.where(scale >= _MIN_LOSS_SCALE, torch.nan)
