"""Find the parts of any network: its head, its stages, its stem, and what each costs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


@dataclass(frozen=True)
class Cost:
    """For one image. Stages are listed in order; what follows the last one is the head."""

    multiply_adds: int
    activations: int  # Values that conv and linear layers put out.
    before_stage: list[int]  # Multiply-adds in the first 0, 1, 2, ... stages.
    stage_outputs: list[int]
    depth_of_stage: list[float]  # The share of the plain multiply-adds in the first 0, 1, 2, ... stages.

    def trained_share(self, frozen_stages: int) -> float:
        return 1 - self.before_stage[frozen_stages] / self.multiply_adds


def heads(model: Any) -> list[nn.Module]:
    """The layers that give the logits: one, or two in networks with a distillation token."""
    found = model.get_classifier()
    outer = found if isinstance(found, tuple | list) else [found]
    layers = [[layer for layer in part.modules() if isinstance(layer, nn.Linear | nn.Conv2d)] for part in outer]
    return [layer for part in layers for layer in part if len(layer.weight) == len(part[-1].weight)]


def head_keys(model: nn.Module) -> list[str]:
    """The state-dict entries that have one row for each class."""
    layers = heads(model)
    return [f"{name}.{key}" for name, layer in model.named_modules() if layer in layers for key in layer.state_dict()]


def stages(model: nn.Module) -> list[str]:
    """The name of the module that ends each stage, as timm lists them for feature extraction."""
    modules = dict(model.named_modules())
    return [entry["module"] for entry in _feature_info(model) if entry["module"] and entry["module"] in modules]


def stage_info(model: nn.Module) -> dict[str, dict[str, Any]]:
    """Each stage's channels and stride, by the name of its last module."""
    return {entry["module"]: entry for entry in _feature_info(model)}


def _feature_info(model: nn.Module) -> Any:
    info = getattr(model, "feature_info", [])
    return getattr(info, "info", info)


def probe_image(size: tuple[int, int]) -> Tensor:
    """A batch of one varied image, made without random numbers."""
    return torch.linspace(-2, 2, 3 * size[0] * size[1]).mul(97).sin().view(1, 3, *size)


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def first_convs(model: nn.Module) -> list[nn.Conv2d]:
    """The convs that read the image: several where there are parallel branches, as in RepVGG."""
    return [module for module in model.modules() if isinstance(module, nn.Conv2d) and module.in_channels == 3]


def shrink_stem(model: nn.Module) -> bool:
    """Take one halving out of the stem: its max-pool, or else its first stride. False if it has neither."""
    if isinstance(getattr(model, "maxpool", None), nn.MaxPool2d):
        model.maxpool = nn.Identity()
        return True
    readers = first_convs(model)
    if not readers or any(conv.stride != (2, 2) for conv in readers):
        return False
    for conv in readers:
        conv.stride = (1, 1)
    return True


def multiply_adds_a_value(layer: Any) -> float:
    return layer.weight[0].numel()


@torch.no_grad()
def measure(model: nn.Module, size: tuple[int, int], price: Callable[[Any], float] = multiply_adds_a_value) -> Cost:
    """Count conv and linear multiply-adds by running one blank image through the network, in eval mode.

    `price` says what one value of a layer's output counts for.
    """
    multiply_adds = plain = activations = 0
    before_stage, plain_before_stage, stage_outputs = [0], [0], [3 * size[0] * size[1]]

    def count(layer: Any, _: Any, output: Tensor) -> None:
        nonlocal multiply_adds, plain, activations
        plain += round(output.numel() * multiply_adds_a_value(layer))
        multiply_adds += round(output.numel() * price(layer))
        activations += output.numel()

    def end_stage(_: nn.Module, __: Any, output: Any) -> None:
        before_stage.append(multiply_adds)
        plain_before_stage.append(plain)
        stage_outputs.append(output.numel() if isinstance(output, Tensor) else 0)

    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    hooks += [model.get_submodule(name).register_forward_hook(end_stage) for name in stages(model)]
    try:
        model.eval()(next(model.parameters()).new_zeros(1, 3, *size))
    finally:
        for hook in hooks:
            hook.remove()
    return Cost(multiply_adds, activations, before_stage, stage_outputs, [done / plain for done in plain_before_stage])
