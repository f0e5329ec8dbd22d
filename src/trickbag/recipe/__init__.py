"""The options of a run: their declaration, their files and presets, and the planner that fills them in."""

from .choices import Choices
from .files import read_recipe, write_recipe
from .options import OPTIONS, Recipe, flag
from .presets import PRESETS
from .table import TRICKS

__all__ = ["OPTIONS", "PRESETS", "TRICKS", "Choices", "Recipe", "flag", "read_recipe", "write_recipe"]
