"""Any classifier with feature maps, as the backbone of a detector or a segmenter."""

import copy
import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...models.structure import stage_info, stages


class NoFeatureMaps(ValueError):
    pass


class Backbone(nn.Module):
    """Gives the map that each stage of `network` ends with. What follows the last stage is cut off, in place."""

    def __init__(self, network: nn.Module, size: tuple[int, int]) -> None:
        super().__init__()
        self.network, self.stages = network, list(dict.fromkeys(stages(network)))
        if not self.stages:
            raise NoFeatureMaps
        entries = stage_info(network)
        self.channels = [entries[name]["num_chs"] for name in self.stages]
        self._stated_strides = [entries[name]["reduction"] for name in self.stages]
        self._outputs: dict[str, Tensor] = {}
        for name in self.stages:
            network.get_submodule(name).register_forward_hook(partial(Backbone._keep, self, name))
        _cut_after_last_stage(self, size)
        # Measured, because a small stem or a dilation changes what the network states.
        self.strides = [_stride(size, maps) for maps in _probe(self, size)]

    def forward(self, images: Tensor) -> list[Tensor]:
        getattr(self.network, "forward_features", self.network)(images)
        return [self._as_map(self._outputs.pop(name), stage, images) for stage, name in enumerate(self.stages)]

    def dilate(self, stride: int, size: tuple[int, int]) -> bool:
        """Keep the later stages at `stride`: they stop halving, and spread their kernels instead.

        False, with nothing changed, if the network halves in a way that cannot be undone.
        """
        wanted = [min(each, stride) for each in self.strides]
        try:
            trial = copy.deepcopy(self)
            _dilate(trial, stride, size)
            found = [maps.shape[2:] for maps in _probe(trial, size)]
        except (RuntimeError, ValueError):
            return False
        plain = dict(zip(self.strides, (maps.shape[2:] for maps in _probe(self, size)), strict=True))
        if found != [plain.get(each) for each in wanted]:
            return False
        _dilate(self, stride, size)
        self.strides = wanted
        return True

    def _keep(self, name: str, _: nn.Module, __: Any, output: Tensor) -> None:
        self._outputs[name] = output

    def _as_map(self, output: Any, stage: int, images: Tensor) -> Tensor:
        if not isinstance(output, Tensor) or output.ndim not in (3, 4):
            raise NoFeatureMaps
        if output.ndim == 3:  # A transformer's tokens, with the class token first.
            rows, columns = (side // self._stated_strides[stage] for side in images.shape[2:])
            output = output[:, -rows * columns :].unflatten(1, (rows, columns))
        elif output.shape[1] == self.channels[stage] and getattr(self.network, "output_fmt", "") != "NHWC":
            return output
        if output.shape[-1] != self.channels[stage]:
            raise NoFeatureMaps
        return output.permute(0, 3, 1, 2)


@torch.no_grad()
def _probe(backbone: nn.Module, size: tuple[int, int]) -> list[Tensor]:
    return backbone.eval()(next(backbone.parameters()).new_zeros(1, 3, *size))


def _stride(size: tuple[int, int], maps: Tensor) -> int:
    return 2 ** round(math.log2(max(size) / max(maps.shape[2:])))


def _cut_after_last_stage(backbone: Backbone, size: tuple[int, int]) -> None:
    """Weights that get no gradient would be saved for nothing, and would stall training on several ranks."""
    network, last = backbone.network, backbone.stages[-1]
    finished: list[nn.Module] = []
    with ExitStack() as hooks:
        for module in network.modules():
            hooks.enter_context(module.register_forward_hook(lambda module, *_: finished.append(module)))
        _probe(backbone, size)
    while finished[-1] is not network.get_submodule(last):
        finished.pop()
    used = set(finished)
    parent = network
    for part in last.split("."):
        children = dict(parent.named_children())
        for name in list(children)[list(children).index(part) + 1 :]:
            if used.isdisjoint(children[name].modules()) and list(children[name].parameters()):
                setattr(parent, name, nn.Identity())
        parent = children[part]


def _dilate(backbone: Backbone, stride: int, size: tuple[int, int]) -> None:
    input_strides: dict[Any, int] = {}

    def watch(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        input_strides[layer] = _stride(size, inputs[0])

    with ExitStack() as hooks:
        for layer in backbone.modules():
            if isinstance(layer, nn.Conv2d | nn.AvgPool2d | nn.MaxPool2d):
                hooks.enter_context(layer.register_forward_pre_hook(watch))
        _probe(backbone, size)
    for layer, input_stride in input_strides.items():
        rate, halves = input_stride // stride, layer.stride not in (1, (1, 1))
        if isinstance(layer, nn.Conv2d) and rate:
            layer.stride = (1, 1)
            if layer.kernel_size != (1, 1):
                layer.dilation = tuple(rate * each for each in layer.dilation)
                if not isinstance(layer.padding, str):
                    layer.padding = tuple(rate * each for each in layer.padding)
        elif isinstance(layer, nn.AvgPool2d) and rate and halves:  # ResNet-D's shortcut.
            layer.kernel_size, layer.stride, layer.padding = 1, 1, 0
