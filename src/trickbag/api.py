"""The commands, as Python functions. PyTorch is imported only once the input has passed its quick checks."""

import gc
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .ablation.ladders import LADDERS
from .ablation.questions import Questions
from .audit import check_index
from .console import note, quiet
from .data.annotations.legend import Legend
from .data.dataset import training_classes
from .data.index import DataOptions, Index
from .data.preprocess import Source
from .data.readers import DEMO, read_index
from .data.scan import is_folder
from .data.tables.groups import NO_GROUPS
from .distributed import World, init_distributed, is_under_torchrun
from .errors import InputError, did_you_mean, user_path
from .inference.evaluation import score
from .inference.predictor import Predictor
from .recipe import Request, flag
from .recipe.options import MAY_CHANGE, parse_option, parse_options
from .runs.claim import claiming, holding, is_unfinished, remove_checkpoint, was_killed_at_the_end
from .runs.folder import CONFIG, METRICS, RECIPE, REQUEST, STUDY, WEIGHTS, read_json
from .runs.request import read_request, stored_reading, write_request
from .tasks import outputs_class

if TYPE_CHECKING:
    from .inference.run import Run

StrPath = str | os.PathLike[str]  # An open run or export is one too.
Names = str | Iterable[str] | None
_DEMO_EPOCHS = 6.0  # A first look should be short.


def train(data: StrPath, *, out: StrPath | None = None, recipe: StrPath | None = None, **options: Any) -> "Run":
    """Train a classifier, detector or segmenter on `data` and save it in `out`, by default a new folder under runs/.

    `recipe` is a preset's name or a TOML file, and `options` are the fields of `trickbag.Recipe`.
    If `out` holds an unfinished run with the same options and data, it is resumed.
    """
    started = time.monotonic()
    return _start(data, Request.parse(options, recipe, _absolute(data)), out, started)


def resume(run: StrPath, *, data: StrPath | None = None, **options: Any) -> Any:
    """Carry on a run from its last checkpoint, or a study; returns what `train` or `ablate` would. A finished run
    is returned as it is.

    `data` says where its data is now, if it has moved. `options` are `device`, `accumulate` and `checkpoint_every`.
    """
    started, folder = time.monotonic(), user_path(run, "a run folder")
    changes = Request.parse(options).options
    with init_distributed() as world, ExitStack() as held:
        request = world.on_main(lambda: _reopen(folder, held))
        if fixed := [name for name in changes if name not in (request.may_change if request else MAY_CHANGE)]:
            raise InputError(f"{folder} cannot change {flag(fixed[0])} halfway. Start anew.")
        if request is None:
            note(f"{folder} is already finished.")
            finished: Any = load(folder, device=changes.get("device", "auto"))
            finished.metrics["resumed_from_step"] = finished.metrics["steps"]
            return finished
        has_moved = request.data != DEMO and not Path(request.data).exists()
        if has_moved and not data:
            raise InputError(f"The data of {folder} is no longer in {request.data}. Say where it is with --data.")
        # The stored task settles a layout that has come to be refused as ambiguous since the run began.
        index = _read_for_training(data or request.data, request.given | world.on_main(lambda: stored_reading(folder)))
        if has_moved and data and world.is_main:
            write_request(folder, replace(request, data=_absolute(data)))
        return _execute(replace(request, options=request.options | changes), index, folder, started, world)


def ablate(
    data: StrPath,
    *,
    tricks: str | Iterable[str] | None = None,
    vary: str | Iterable[str] | Mapping[str, Any] | None = None,
    ladder: str | None = None,
    seeds: int | None = None,
    out: StrPath | None = None,
    recipe: StrPath | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Measure which tricks help on `data`: all that apply, some `tricks`, the values in `vary`, or a `ladder`.

    `recipe` and `options` shape the base, as in `train`; `time` is the whole study's. The same call carries on
    an interrupted study.
    """
    started = time.monotonic()
    questions = Questions.parse(tricks, vary, ladder, seeds)
    recipe = recipe or (LADDERS[questions.ladder].preset if questions.ladder else None)
    request = replace(Request.parse(options, recipe, _absolute(data)), study=asdict(questions))
    questions.base(request)  # Refuses options that contradict the questions.
    return _start(data, request, out, started)


def check(
    data: StrPath,
    *,
    task: str | None = None,
    masks: StrPath | None = None,
    group_column: Names = None,
    ignore: Names = None,
) -> dict[str, Any]:
    """Find unreadable files, duplicates, leaks between splits and pictures under two labels. It changes nothing."""
    _check_is_data(data)
    options = parse_options({"task": task, "masks": masks, "group_column": group_column, "ignore": ignore})
    return check_index(read_index(data, DataOptions.among(options)))


def load(model: StrPath, *, device: str = "auto") -> Predictor:
    """Open a run folder or an exported .onnx file. A model that is open already stays so, unless `device` is given."""
    device = parse_option("device", device)
    if isinstance(model, Predictor) and device == "auto":
        return model
    path = _model_path(model)
    if path.is_file():
        from .inference.onnx import OnnxModel

        return OnnxModel(path, device)
    with _importing():
        from .inference.run import Run

    return Run.open(path, device)


def predict(
    model: StrPath,
    images: Source | Iterable[Source],
    *,
    out: StrPath | None = None,
    draw: bool = False,
    min_score: float | None = None,
    probabilities: bool = True,
    device: str = "auto",
) -> list[dict[str, Any]]:
    """Label paths, folders, PIL images or arrays; see `Run.predict`. To call it often, `load` the model once."""
    predictor = load(model, device=device)
    return predictor.predict(images, out=out, draw=draw, min_score=min_score, probabilities=probabilities)


def evaluate(
    model: StrPath,
    data: StrPath,
    *,
    split: str | None = None,
    masks: StrPath | None = None,
    ignore: Names = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Score a model: on the validation split if the data has one or is the run's own, else on every image.

    `masks` replaces the choice that the model was trained with, and `ignore` adds to its ignored classes.
    """
    started = time.monotonic()
    _check_is_data(data)
    predictor = load(model, device=device)
    own, given = predictor.metadata.data_options, DataOptions.among(parse_options({"masks": masks, "ignore": ignore}))
    options = replace(own, masks=given.masks or own.masks, ignore=own.ignore + given.ignore, group_column=(NO_GROUPS,))
    index = _read(data, options, predictor.metadata.legend)
    return score(predictor, index, split) | {"seconds": round(time.monotonic() - started, 2)}


def export(
    run: StrPath, *, out: StrPath | None = None, int8: bool = False, data: StrPath | None = None
) -> dict[str, Any]:
    """Fuse a run and write it as one ONNX file, scored on the run's validation images.

    `data` says where the run's data is now, if it has moved.
    """
    folder = _model_path(run)
    if data:
        _check_is_data(data)
    if int8 not in (True, False):
        raise InputError(f"int8 must be True or False, not {int8!r}.")
    if folder.is_file():
        raise InputError(f"{folder} is an export already. Give the run folder that it came from.")
    target = user_path(out, "an .onnx file") if out else folder / ("model.int8.onnx" if int8 else "model.onnx")
    if not _is_onnx(target):
        raise InputError(f"--out must be a file name that ends in .onnx, not {target}.")
    if target.exists():
        try:
            load(target)  # An earlier export can be made again; nothing else can.
        except InputError:
            raise InputError(
                f"{target} is not an earlier export, or is damaged. Delete it, or choose another --out."
            ) from None
    with _importing():
        from .deploy.export import export_run
        from .inference.run import Run

    return export_run(Run.open(folder), target, int8, data)


def _model_path(model: StrPath) -> Path:
    """An .onnx file, or the folder of a run or a study in any state."""
    wanted = "a run folder or an .onnx file"
    path = user_path(model, wanted)
    if not (_holds(path, CONFIG, REQUEST, STUDY) if is_folder(path) else _is_onnx(path)):
        raise InputError(f"{path} is not {wanted}. Give first what `trickbag train` or `trickbag export` wrote.")
    return path


def _check_is_data(data: StrPath) -> None:
    path = user_path(data, "a folder of images or a CSV file")
    if data != DEMO and (_holds(path, RECIPE) and _holds(path, WEIGHTS) if is_folder(data) else _is_onnx(path)):
        raise InputError(f"{path} is a trained model, where the data belongs. --help shows the order of arguments.")


def _holds(folder: Path, *any_of: str) -> bool:
    return any(os.access(folder / name, os.F_OK) for name in any_of)


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


@contextmanager
def _importing() -> Iterator[None]:
    """PyTorch and timm make many objects, which all stay. Searching them for garbage meanwhile costs a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _read(data: StrPath, options: DataOptions, legend: Legend | None = None) -> Index:
    try:
        index = read_index(data, options, legend)
    except InputError as error:
        if options.task and (found := _task_shown(data)) not in (None, options.task):
            raise InputError(
                f"{error} It is data for --task {found}, and the model or the recipe is a "
                f"{outputs_class(options.task).model_noun}'s. To build on a run, train with --backbone RUN."
            ) from None
        raise
    if index.ignored:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in index.ignored.items())
        note(f"Ignored files: {counts}.")
    return index


def _task_shown(data: StrPath) -> str | None:
    with quiet(), suppress(InputError):
        return read_index(data).task
    return None


def _read_for_training(data: StrPath, options: Mapping[str, Any]) -> Index:
    index = _read(data, DataOptions.among(options))
    training_classes(index)
    return index


def _absolute(data: StrPath) -> str:
    _check_is_data(data)
    return DEMO if data == DEMO else str(Path(data).expanduser().absolute())


def _start(data: StrPath, request: Request, out: StrPath | None, started: float) -> Any:
    out = None if out is None else user_path(out, "a new folder")
    with init_distributed() as world, ExitStack() as held:
        index = _read_for_training(data, request.given)
        name = f"{index.name}-study" if request.study else index.name
        # torchrun restarts a failed run with the same command, which must find its folder again.
        claim = claiming(out, name, index.folders, request, carries_on=bool(request.study) or is_under_torchrun())
        return _execute(request, index, world.on_main(lambda: held.enter_context(claim)), started, world)


def _execute(request: Request, index: Index, folder: Path, started: float, world: World) -> Any:
    questions = Questions(**request.study) if request.study else None
    request = questions.base(request) if questions else request
    if request.data == DEMO and not request.given.keys() & {"model", "weights"}:
        # It must work offline.
        request = replace(request, defaults={"pretrained": False} | ({} if request.time else {"epochs": _DEMO_EPOCHS}))
    if questions:
        with _importing():
            from .ablation.study import run_study

        return run_study(request, questions, index, folder, started, world)
    with _importing():
        from .training.run import train_run
        from .training.setup import DatasetCache

    return train_run(request, DatasetCache(index), folder, started, world)


def _reopen(folder: Path, held: ExitStack) -> Request | None:
    """Lock an unfinished run's folder and read what it was asked for. None if it is finished."""
    if is_unfinished(folder):
        read_request(folder)  # Another program's folder is refused before anything in it is touched.
        held.enter_context(holding(folder))
    if is_unfinished(folder):
        return read_request(folder)
    if not (folder / METRICS).exists():
        unfinished = [other.name for other in folder.parent.glob("*") if _holds(other, REQUEST)]
        hint = did_you_mean(folder.name, unfinished, str(folder).removesuffix(folder.name))
        advice = hint or " If `train` was stopped before it began, run it again."
        raise InputError(f"There is no run in {folder}.{advice}")
    read_json(folder / METRICS)
    if was_killed_at_the_end(folder):
        remove_checkpoint(folder)
    return None
