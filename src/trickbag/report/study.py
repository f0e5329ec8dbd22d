"""The page of an ablation study."""

import math
from pathlib import Path
from typing import Any

from .axes import Axis, linear_axis, stretched_axis
from .page import TEMPLATES, write_page

_WIDEST_LINEAR_RANGE = 12  # In lengths of a short interval's reach.


def write_study_page(path: Path, study: dict[str, Any], metric_title: str) -> None:
    effects = study["effects"] if study["ladder"] else sorted(study["effects"], key=lambda effect: -effect["delta"])
    axis = _axis(effects)
    context = {"metric": metric_title, "study": study, "effects": effects, "axis": axis}
    write_page(path, [TEMPLATES / "study.html"], **context, is_stretched=axis.warp is not float)


def _axis(effects: list[dict[str, Any]]) -> Axis:
    marks = [effect.get(key) for effect in effects for key in ("low", "delta", "high", "paper")]
    values = [0, *(mark for mark in marks if mark is not None and math.isfinite(mark))]
    reaches = sorted(reach for effect in effects if (reach := max(-effect["low"], effect["high"])) > 0)
    short = reaches[len(reaches) // 4] if reaches else math.inf
    if max(values) - min(values) > _WIDEST_LINEAR_RANGE * short:
        return stretched_axis(values, short)
    return linear_axis(values if any(values) else [-1, 1], margin=0.05, most_steps=7)
