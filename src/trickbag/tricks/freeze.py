"""Freeze the start of a network, and cut it off so that its output can be computed once."""

import copy

from torch import nn


def freeze(model: nn.Module, last: str) -> list[nn.Module]:
    """Stop training everything up to and including the submodule named `last`; return those modules.

    They are put in eval mode, so that their batch-norm statistics stay. `model.train()` undoes that part.
    """
    frozen = list(split_after(model, last)[0])
    for module in frozen:
        module.requires_grad_(False).eval()
    # A transformer's position embedding and class token belong to the model itself, and come before its blocks.
    for parameter in model.parameters(recurse=False):
        parameter.requires_grad_(False)
    return frozen


def split_after(model: nn.Module, last: str) -> tuple[nn.Sequential, nn.Module]:
    """The submodules up to `last` in a row, and the model without them. Both share the model's weights.

    Their chain equals the model only if it runs those submodules in a row, so compare the outputs once.
    """
    child_name, _, rest = last.partition(".")
    model.get_submodule(child_name)
    front = nn.Sequential()
    back = copy.copy(model)
    back._modules = dict(model._modules)
    for name, child in model.named_children():
        if name == child_name and rest:
            inner_front, back._modules[name] = split_after(child, rest)
            front.extend(inner_front)
        else:
            front.append(child)
            back._modules[name] = nn.Identity()
        if name == child_name:
            break
    return front, back
