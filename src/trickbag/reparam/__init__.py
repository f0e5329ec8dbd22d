"""Train with branches, ship without them: `expand` adds linear branches and `fuse` merges them."""

from .blocks import ACNetBlock, QARepVGGBlock, RepVGGBlock
from .common import ReparamError
from .expansion import STYLES, expand
from .fusion import FusionReport, fuse, fuse_with_report

__all__ = [
    "STYLES",
    "ACNetBlock",
    "FusionReport",
    "QARepVGGBlock",
    "RepVGGBlock",
    "ReparamError",
    "expand",
    "fuse",
    "fuse_with_report",
]
