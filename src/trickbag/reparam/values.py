"""Copy a model, and look inside nested arguments and outputs."""

import copy
import dataclasses
from typing import Any

from torch import Tensor, nn

from .errors import ReparamError


def copy_of(model: nn.Module) -> nn.Module:
    """A deep copy, even of a model that caches computed tensors, as `weight_norm` does."""
    cached = [value for module in model.modules() for value in vars(module).values()]
    memo = {id(v): v.detach().clone() for v in cached if isinstance(v, Tensor) and v.grad_fn is not None}
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise ReparamError(f"Cannot copy the model: {error}") from error


def leaves(value: Any) -> list[Any]:
    """Everything inside nested tuples, lists, dictionaries, slices and dataclasses."""
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    elif isinstance(value, dict):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, tuple | list) else [value]
