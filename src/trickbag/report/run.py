"""What the report of any task has: its curves and its recipe, as a page and as JSON."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ..recipe import OPTIONS, Recipe
from ..recipe.options import spell
from ..runs.folder import write_versioned
from .axes import Axis, linear_axis
from .page import METRIC_NAMES, without_folders, write_page

PAGE, FIGURES, PREDICTIONS = "report.html", "report.json", "predictions.csv"
_MAX_POINTS = 200

Point = tuple[float, float]


@dataclass(frozen=True)
class Plot:
    title: str
    note: str
    points: list[Point]
    x: Axis
    y: Axis
    is_score: bool = False


def write_report(
    folder: Path,
    template: str,
    *,
    recipe: Recipe,
    metrics: dict[str, Any],
    history: list[dict[str, Any]],
    figures: dict[str, Any],
    **context: Any,
) -> None:
    """`template` extends run.html. It sees `figures`, which go into the JSON too, and `context`, which does not."""
    curves = _curves(history, metrics.get("loss_curve"))
    options = {
        name: without_folders(value) if isinstance(value, str) else value
        for name, value in asdict(recipe).items()
        if value is not None
    }
    scores = {name: value for name, value in metrics.items() if name != "loss_curve"}
    write_versioned(folder / FIGURES, {"metrics": scores, "recipe": options, "curves": curves, **figures}, indent=None)
    epochs = history[-1]["epoch"]
    write_page(
        folder / PAGE,
        template,
        name=folder.resolve().name,
        metrics=metrics,
        recipe=options,
        epochs=epochs,
        option_groups=_option_groups(options),
        plots=[_plot(name, points, epochs) for name, points in curves.items() if points],
        **figures,
        **context,
    )


def _curves(history: list[dict[str, Any]], loss_curve: Sequence[Sequence[float]] | None) -> dict[str, list[Point]]:
    steps = loss_curve or [(row["epoch"], row["loss"], row["lr"]) for row in history]
    curves = {
        "loss": _thinned((epoch, loss) for epoch, loss, _ in steps),
        "lr": _thinned((epoch, lr) for epoch, _, lr in steps),
    }
    for column in history[-1]:
        if column.startswith("val_"):
            curves[column] = _thinned((row["epoch"], row.get(column)) for row in history)
    return curves


def _thinned(points: Iterable[tuple[float, float | None]]) -> list[Point]:
    """The finite points, averaged in runs where there are too many. The last one stays as it is."""
    finite = [(x, y) for x, y in points if y is not None and math.isfinite(y)]
    if len(finite) <= _MAX_POINTS:
        return finite
    *earlier, last = finite
    length = math.ceil(len(earlier) / (_MAX_POINTS - 1))
    runs = (earlier[start : start + length] for start in range(0, len(earlier), length))
    return [*((fmean(x for x, _ in run), fmean(y for _, y in run)) for run in runs), last]


def _plot(name: str, points: list[Point], epochs: float) -> Plot:
    xs, ys = zip(*points, strict=True)
    x = linear_axis([0, epochs, *xs])
    from_zero = linear_axis([0, 1.05 * max(ys)])
    if name == "loss":
        return Plot("Training loss", f"ends at {ys[-1]:.3g}", points, x, from_zero)
    if name == "lr":
        return Plot("Learning rate", f"peaks at {max(ys):.2g}", points, x, from_zero)
    metric = name.removeprefix("val_")
    y = linear_axis([max(0, min(ys) - 1), min(100, max(ys) + 1)])
    return Plot(METRIC_NAMES.get(metric, metric), f"ends at {ys[-1]:.1f}%", points, x, y, is_score=True)


def _option_groups(options: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    groups = defaultdict(list)
    for name, value in options.items():
        is_off = name != "seed" and value in (0, "none")
        groups[OPTIONS[name].group].append({"text": spell(name, value), "help": OPTIONS[name].help, "is_off": is_off})
    return groups
