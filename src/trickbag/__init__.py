"""Train an accurate CNN from a folder of images, quickly, and ship a small fused model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import InputError, TrainingDiverged, did_you_mean

if TYPE_CHECKING:
    from . import tricks
    from .api import ablate, check, evaluate, export, load, predict, resume, train
    from .inference.run import Run
    from .models import create_model
    from .recipe import Recipe
    from .reparam import expand, fuse

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Recipe",
    "Run",
    "TrainingDiverged",
    "ablate",
    "check",
    "create_model",
    "evaluate",
    "expand",
    "export",
    "fuse",
    "load",
    "predict",
    "resume",
    "train",
    "tricks",
]

# Imported on first use, so that --help and prediction from an ONNX file never wait for PyTorch.
_HOMES = {"Recipe": "recipe", "Run": "inference.run", "create_model": "models", "expand": "reparam", "fuse": "reparam"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'trickbag' has no attribute {name!r}.{did_you_mean(name, __all__)}")
    if name == "tricks":
        return import_module(".tricks", __name__)
    return getattr(import_module(f".{_HOMES.get(name, 'api')}", __name__), name)


def __dir__() -> list[str]:
    return __all__
