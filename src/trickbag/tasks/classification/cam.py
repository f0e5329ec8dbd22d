"""Class-activation maps: features times their gradient, at a network's last stage that still tells places apart.

Each place counts by how it differs from the picture's average place. Where a linear head reads the stage's mean,
this is the original CAM, less its mean.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...models.kernels import fast_kernels
from ...models.spec import ModelSpec, Normalize
from ...models.structure import stages

_MIN_PLACES = 9


def activation_maps(
    model: nn.Module, spec: ModelSpec, views: Sequence[np.ndarray], classes: Sequence[int], seconds: float
) -> list[np.ndarray | None]:
    """For each view, a coarse map from 0 to 1 of what speaks for its class, or None if none can be made.

    No further map is begun after `seconds`, so the list may be shorter than `views`.
    """
    device = next(model.parameters()).device
    normalize = Normalize(spec).to(device)
    maps: list[np.ndarray | None] = []
    end = time.monotonic() + seconds
    with _recording(model) as outputs:
        for view, number in zip(views, classes, strict=True):
            outputs.clear()
            image = normalize(torch.tensor(view, device=device).permute(2, 0, 1)[None] / 255)
            try:
                logits = model(image.requires_grad_())[0]
                # What all classes share decides nothing.
                maps.append(_map(model, logits[number] - logits.mean(), outputs, view.shape[0] / view.shape[1]))
            except RuntimeError:  # A layer without a gradient, or no memory: not worth losing the report for.
                maps.append(None)
            if time.monotonic() > end:
                break
    return maps


@contextmanager
def _recording(model: nn.Module) -> Iterator[list[Any]]:
    """Collect the outputs of the network's parts in order, in eval mode and with gradients."""
    outputs: list[Any] = []
    with (
        ExitStack() as undo,
        torch.enable_grad(),
        torch.backends.cudnn.flags(enabled=True),
        fast_kernels(model, winograd=False),
    ):
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        # Features times their gradient sum to zero just before a layer norm, so those networks are read after one.
        norms = [
            layer for name, layer in model.named_modules() if isinstance(layer, nn.LayerNorm) and "attn" not in name
        ]
        for part in {*model.children(), *map(model.get_submodule, stages(model)), *norms}:
            undo.enter_context(part.register_forward_hook(lambda _, __, output: outputs.append(output)))
        yield outputs


def _map(model: nn.Module, evidence: Tensor, outputs: list[Any], aspect: float) -> np.ndarray | None:
    for output in reversed(outputs):
        features = _as_grid(model, output, aspect)
        if features is None or features[0].numel() < _MIN_PLACES:
            continue
        gradient = _as_grid(model, torch.autograd.grad(evidence, output, retain_graph=True)[0], aspect)
        if gradient is None or not gradient.any():  # A ViT's head reads the class token alone.
            continue
        distinct = features - features.mean((1, 2), keepdim=True)
        heat = (gradient * distinct).sum(0).relu().detach().float().cpu().numpy()
        return heat / heat.max() if 0 < heat.max() < math.inf else None
    return None


def _as_grid(model: nn.Module, output: Any, aspect: float) -> Tensor | None:
    """One image's features as (channels, rows, columns), whether channels come first, last, or in tokens."""
    if not isinstance(output, Tensor) or len(output) != 1:
        return None
    features = output[0]
    if features.ndim == 3:
        layouts = features, features.permute(2, 0, 1)
        return min(layouts, key=lambda grid: abs(math.log(grid.shape[1] / grid.shape[2] / aspect)))
    grids = (getattr(module, "grid_size", None) for module in model.children())
    grid = next((grid for grid in grids if isinstance(grid, tuple)), None)
    if features.ndim == 2 and grid and len(features) - math.prod(grid) in (0, getattr(model, "num_prefix_tokens", 1)):
        return features[-math.prod(grid) :].T.unflatten(1, grid)
    return None
