"""Choose what the user left open, and refuse what cannot apply.

The choice depends on the data, the options and the kind of hardware alone, so a run repeats exactly.
"""

from .defaults import max_useful_epochs
from .plan import Plan, fit_to_image_count, plan

__all__ = ["Plan", "fit_to_image_count", "max_useful_epochs", "plan"]
