"""An estimate of the time that a step takes. A merge that would be slower is not made."""

import math

from torch.fx import Node

from .affine import Affine, Conv, Scale, is_identity
from .nodes import facts, op_name

# Writing one element of a tensor takes about as long as this many multiply-adds.
_WRITE_COST = 16
SLOWER = "one layer would be slower"


def cost(step: Affine | None, shape: tuple[int, ...]) -> int:
    """Estimated time, in multiply-adds, of a map with output `shape`. None stands for an addition."""
    per_element = _WRITE_COST
    if is_identity(step):
        return 0
    if isinstance(step, Conv):
        taps = math.prod(step.kernel_size)
        per_element += taps * step.in_channels // step.groups if step.is_layer or taps > 1 else 0
    return per_element * math.prod(shape)


def node_cost(node: Node) -> int:
    step = facts(node).step
    copies = isinstance(step, Scale) and op_name(node) != "contiguous"  # even `0 + x` takes a pass
    return cost(None if copies else step, facts(node).shape)
