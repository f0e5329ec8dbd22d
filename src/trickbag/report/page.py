"""From a template to one HTML file that needs nothing beside it."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from .. import __version__
from ..console import counted, duration
from ..runs.folder import replacing

TEMPLATES = Path(__file__).with_name("templates")
_PATH = re.compile(r"(?<![^ =])(?:[/\\]|[A-Za-z]:[/\\]).*?(?= --|$)", re.DOTALL)
_MINUS = "\N{MINUS SIGN}"


def write_page(path: Path, templates: Sequence[Path], **context: Any) -> None:
    page = _environment(tuple(template.parent for template in templates)).get_template(templates[0].name)
    with replacing(path) as partial:
        partial.write_text(page.render(context), encoding="utf-8", errors="backslashreplace")


def without_folders(options: str) -> str:
    """Options with only the last part of each absolute path: a page is made to be sent to others."""
    return _PATH.sub(lambda path: PureWindowsPath(path[0]).name, options)  # It knows both kinds of slash.


def _signed(value: float, digits: int = 2) -> str:
    return f"{value:+,.{digits}f}".replace("-", _MINUS) if round(value, digits) else f"{0:.{digits}f}"


@cache
def _environment(folders: tuple[Path, ...]) -> Environment:
    environment = Environment(
        loader=FileSystemLoader([*folders, TEMPLATES]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"version": __version__}
    environment.filters |= {
        "count": counted,
        "duration": duration,
        "signed": _signed,
        "whole": "{:,}".format,
        "tenths": lambda value: "\N{EN DASH}" if value is None else f"{value:.1f}",
        "without_folders": without_folders,
    }
    return environment
