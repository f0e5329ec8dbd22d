"""What expanding and fusing share: their error, and the copy that leaves the caller's model unchanged."""

import copy

from torch import Tensor, nn


class ReparamError(ValueError):
    """A model cannot be expanded or fused. The message says why."""


def copy_of(model: nn.Module) -> nn.Module:
    """A deep copy, even of a model that caches computed tensors, as `weight_norm` does."""
    cached = [value for module in model.modules() for value in vars(module).values()]
    memo = {id(v): v.detach().clone() for v in cached if isinstance(v, Tensor) and v.grad_fn is not None}
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise ReparamError(f"Cannot copy the model: {error}") from error
