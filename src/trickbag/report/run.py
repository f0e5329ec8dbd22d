"""What the report of any task has: its curves and its recipe, as a page and as JSON."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ..inference.outputs import Outputs
from ..recipe import OPTIONS, Recipe
from ..recipe.options import spell
from ..runs.folder import write_versioned
from .axes import Axis, linear_axis
from .page import TEMPLATES, without_folders, write_page
from .spreadsheet import write_csv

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


@dataclass(frozen=True)
class Report:
    """What every run's report shows. A task adds its own part when it calls `write`."""

    folder: Path
    recipe: Recipe
    metrics: dict[str, Any]
    history: list[dict[str, Any]]
    loss_curve: Sequence[Sequence[float]]  # Rows of epoch, loss and rate, finer than the history's.
    outputs: type[Outputs]

    def write(
        self,
        rows: Iterable[dict[str, Any]],
        templates: Sequence[Path] = (),
        figures: dict[str, Any] | None = None,
        **context: Any,
    ) -> None:
        """`rows` go into predictions.csv. The first of `templates` extends run.html, and may extend the others.

        It sees `figures`, which go into report.json too, and `context`, which does not.
        """
        write_csv(self.folder / PREDICTIONS, rows)
        score, epochs = f"val_{self.outputs.metric}", self.history[-1]["epoch"]
        curves = {
            "loss": _thinned((epoch, loss) for epoch, loss, _ in self.loss_curve),
            "lr": _thinned((epoch, lr) for epoch, _, lr in self.loss_curve),
            score: _thinned((row["epoch"], row.get(score)) for row in self.history),
        }
        set_options = ((name, value) for name, value in vars(self.recipe).items() if value is not None)
        options = {name: without_folders(value) if isinstance(value, str) else value for name, value in set_options}
        shared = {"metrics": self.metrics, "recipe": options, **(figures or {})}
        write_versioned(self.folder / FIGURES, shared | {"curves": curves}, indent=None)
        plots = [_plot(name, points, epochs, self.outputs) for name, points in curves.items() if points]
        context |= {"metric": self.outputs.metric, "metric_title": self.outputs.metric_title, "plots": plots}
        context |= {"name": self.folder.resolve().name, "epochs": epochs, "option_groups": _option_groups(options)}
        write_page(self.folder / PAGE, templates or [TEMPLATES / "run.html"], **shared, **context)


def _thinned(points: Iterable[tuple[float, float | None]]) -> list[Point]:
    """The finite points, averaged in runs where there are too many. The last one stays as it is."""
    finite = [(x, y) for x, y in points if y is not None and math.isfinite(y)]
    if len(finite) <= _MAX_POINTS:
        return finite
    *earlier, last = finite
    length = math.ceil(len(earlier) / (_MAX_POINTS - 1))
    runs = (earlier[start : start + length] for start in range(0, len(earlier), length))
    return [*((fmean(x for x, _ in run), fmean(y for _, y in run)) for run in runs), last]


def _plot(name: str, points: list[Point], epochs: float, outputs: type[Outputs]) -> Plot:
    xs, ys = zip(*points, strict=True)
    x = linear_axis([0, epochs, *xs])
    from_zero = linear_axis([0, 1.05 * max(ys)])
    if name == "loss":
        return Plot("Training loss", f"ends at {ys[-1]:.3g}", points, x, from_zero)
    if name == "lr":
        return Plot("Learning rate", f"peaks at {max(ys):.2g}", points, x, from_zero)
    y = linear_axis([max(0, min(ys) - 1), min(max(100, *ys), max(ys) + 1)])
    return Plot(outputs.metric_title, f"ends at {ys[-1]:.1f}{outputs.metric_unit}", points, x, y, is_score=True)


def _option_groups(options: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    groups = defaultdict(list)
    for name, value in options.items():
        is_off = name != "seed" and value in (0, "none")
        groups[OPTIONS[name].group].append({"text": spell(name, value), "help": OPTIONS[name].help, "is_off": is_off})
    return groups
