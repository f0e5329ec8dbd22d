"""Train with branches, ship without them: `expand` adds linear branches and `fuse` merges them."""

from .blocks import ACNetBlock, QARepVGGBlock, RepVGGBlock
from .errors import ReparamError
from .expansion import STYLES, expand
from .fusion import fuse, fuse_with_report
from .report import FusionReport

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
