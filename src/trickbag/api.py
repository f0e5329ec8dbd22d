"""The commands, as Python functions. PyTorch is imported only once the input has passed its quick checks."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .console import note
from .data.dataset import training_classes
from .data.index import Index
from .data.layouts import read_index
from .errors import InputError
from .recipe import Choices
from .recipe.options import parse_option
from .runs.classifier import Classifier
from .runs.evaluation import score
from .runs.folder import new_run_folder

if TYPE_CHECKING:
    from .runs.run import Run

StrPath = str | os.PathLike[str]
_DEMO_EPOCHS = 6.0  # A first look should be short.


def train(data: StrPath, *, out: StrPath | None = None, recipe: StrPath | None = None, **options: Any) -> "Run":
    """Train a classifier on `data` and save it in `out`, by default a new folder under runs/.

    `recipe` is a preset's name or a TOML file, and `options` are the fields of `trickbag.Recipe`.
    """
    started = time.monotonic()
    choices = Choices(options, recipe)
    if data == "demo" and not choices.given.keys() & {"model", "weights"}:
        choices.suggest(pretrained=False)  # It must work offline.
        if not choices["time"]:
            choices.suggest(epochs=_DEMO_EPOCHS)
    index = _read(data)
    training_classes(index)
    with new_run_folder(out, index) as folder:
        from .hardware import explaining_lack_of_memory
        from .training.job import train_run

        with explaining_lack_of_memory():
            return train_run(choices, index, folder, started)


def load(model: StrPath, *, device: str = "auto") -> Classifier:
    """Open a run folder or an exported .onnx file."""
    path, device = Path(model).expanduser(), parse_option("device", device)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a run folder or an exported .onnx file.")
    if path.suffix.lower() == ".onnx" and path.is_file():
        from .deploy.runtime import OnnxClassifier

        return OnnxClassifier(path, device)
    if not path.is_dir():
        raise InputError(f"{path} is neither a run folder nor an .onnx file. Give the run's folder.")
    from .runs.run import Run

    return Run.open(path, device)


def evaluate(
    model: StrPath | Classifier, data: StrPath, *, split: str | None = None, device: str = "auto"
) -> dict[str, Any]:
    """Score a model: on the validation split if the data has one or is the run's own, else on every image."""
    started = time.monotonic()
    index = _read(data)
    classifier = model if isinstance(model, Classifier) else load(model, device=device)
    return score(classifier, index, split) | {"seconds": round(time.monotonic() - started, 2)}


def export(
    run: "StrPath | Run", *, out: StrPath | None = None, int8: bool = False, data: StrPath | None = None
) -> dict[str, Any]:
    """Fuse a run and write it as one ONNX file, scored on the run's validation images.

    `data` says where the run's data is now, if it has moved.
    """
    folder = run.path if isinstance(run, Classifier) else Path(run).expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a run folder. Give a folder that `trickbag train` wrote.")
    target = Path(out).expanduser() if out else folder / ("model.int8.onnx" if int8 else "model.onnx")
    if target.suffix.lower() != ".onnx":
        raise InputError(f"--out must be a file name that ends in .onnx, not {target}.")
    if target.exists():
        try:
            load(target).seen  # noqa: B018 (an earlier export can be made again; nothing else can)
        except InputError:
            raise InputError(f"{target} exists and is not an earlier export. Choose another --out.") from None
    from .deploy.export import export_run
    from .runs.run import Run

    return export_run(Run.open(folder), target, int8, read_index(data).root if data else None)


def _read(data: StrPath) -> Index:
    index = read_index(data)
    if index.ignored:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in index.ignored.items())
        note(f"Ignored files: {counts}.")
    return index
