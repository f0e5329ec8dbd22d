"""Turn a trained network into a finished run folder."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..recipe import Recipe
from ..runs.claim import remove_checkpoint
from ..runs.folder import HISTORY, METRICS, RECIPE, replacing, save_recipe, write_versioned
from .history import History
from .work import Score, Work


def save_run(
    folder: Path, work: Work, recipe: Recipe, history: History, score: Score, seconds: Callable[[], float]
) -> dict[str, Any]:
    """Returns the metrics, with the seconds that the run has taken by then."""
    rows = history.table(f"val_{work.metric}", score.metrics[work.metric])
    try:
        save_recipe(folder / RECIPE, recipe)
        work.save(folder)
        _write_history(folder / HISTORY, rows)
        so_far = {"seconds": seconds(), "loss_curve": history.curve()}
        work.write_report(folder, recipe, score.metrics | so_far, rows, score.findings)
        metrics = score.metrics | {"seconds": seconds()}
        write_versioned(folder / METRICS, metrics)  # Last: it marks the end.
    except OSError as error:
        raise InputError(
            f"Could not save the run in {folder} ({error.strerror}). Put that right, then `trickbag resume {folder}`."
        ) from error
    remove_checkpoint(folder)
    return metrics


def _write_history(path: Path, rows: list[dict[str, Any]]) -> None:
    with replacing(path) as partial, partial.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
