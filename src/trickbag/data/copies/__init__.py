"""Which images show one picture: saved again, resized, brightened, mirrored or slightly trimmed.

Every image gives a small thumbnail when it is decoded. `candidates.py` finds the few pairs whose thumbnails nearly
agree, `matching.py` decodes those again for a closer look, and `groups.py` joins the pairs that pass.
"""

from .groups import equal_groups, find_copies

__all__ = ["equal_groups", "find_copies"]
