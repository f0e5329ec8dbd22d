"""The options of a run: their declaration, their files and presets, and what the user asked for."""

from .files import read_recipe, write_recipe
from .options import OPTIONS, Recipe, flag
from .presets import PRESETS
from .request import Draft, Request
from .table import TRICKS

__all__ = ["OPTIONS", "PRESETS", "TRICKS", "Draft", "Recipe", "Request", "flag", "read_recipe", "write_recipe"]
