"""Whole-network initialisation, for fresh networks only."""

from collections.abc import Callable

from torch import Tensor, nn


def xavier_init(model: nn.Module) -> None:
    """Weights from U(-a, a) with a = sqrt(6 / (fan_in + fan_out)), and biases of zero."""
    _initialize(model, nn.init.xavier_uniform_, (nn.Conv2d, nn.Linear))


def he_init(model: nn.Module) -> None:
    """Conv weights from N(0, 2 / fan_out), and conv biases of zero."""
    _initialize(model, lambda weight: nn.init.kaiming_normal_(weight, mode="fan_out"), (nn.Conv2d,))


def _initialize(
    model: nn.Module, fill: Callable[[Tensor], Tensor], kinds: tuple[type[nn.Conv2d | nn.Linear], ...]
) -> None:
    for module in model.modules():
        if isinstance(module, kinds):
            fill(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
