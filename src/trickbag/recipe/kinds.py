"""Kinds of option value. Each reads text from a shell and native values from Python or TOML alike."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from datetime import timedelta
from numbers import Integral, Real
from typing import Any

from ..errors import user_path

MIN_SIDE, MAX_SIDE = 8, 4096
PHASES = 100
SWITCH_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


@dataclass(frozen=True)
class Kind:
    placeholder: str
    expects: str
    parse: Callable[[Any], Any]  # Raises ValueError, TypeError or KeyError on a value of another kind.
    choices: tuple[str, ...] = ()
    repeats: bool = False


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _real(value: Any) -> float:
    _require(isinstance(value, str | Real) and not isinstance(value, bool))
    return float(value)


def _integer(value: Any) -> int:
    # Not "1.000": that is a thousand to some.
    _require(isinstance(value, str | Integral) and not isinstance(value, bool))
    return int(value)


def whole(low: int, high: int = 2**63 - 1) -> Kind:
    def parse(value: Any) -> int:
        _require(low <= _integer(value) <= high)
        return _integer(value)

    return Kind("N", f"a whole number from {low}" + (f" to {high:,}" if high < 2**63 - 1 else " up"), parse)


def number(interval: str) -> Kind:
    """A number within an interval written as in mathematics: "[0, 1)" admits 0 and not 1."""
    low, high = (float(end) for end in interval[1:-1].split(","))
    has_low, has_high = interval[0] == "[", interval[-1] == "]"

    def parse(value: Any) -> float:
        x = _real(value)
        _require(low < x < high or (has_low and x == low) or (has_high and x == high))
        return x

    expects = f"a number {'of at least' if has_low else 'above'} {low:g}"
    if high < float("inf"):
        expects += f" and {'at most' if has_high else 'below'} {high:,.0f}"
    return Kind("X", expects, parse)


def choice(*names: str) -> Kind:
    return one_of(names)


def one_of(names: Collection[str]) -> Kind:
    """`names` may grow later, as the table of tasks can."""

    def parse(value: Any) -> str:
        name = str(value).strip().lower()
        _require(name in names)
        return name

    return Kind("|".join(names), f"one of {', '.join(names)}", parse, tuple(names))


def _switch(value: Any) -> bool:
    return SWITCH_WORDS[str(value).strip().lower()]


def _size(value: Any) -> tuple[int, int]:
    sides = re.split("[x\N{MULTIPLICATION SIGN}]", value.lower()) if isinstance(value, str) else value
    sides = list(sides) if isinstance(sides, Iterable) else [sides]
    height, width = map(whole(MIN_SIDE, MAX_SIDE).parse, sides * 2 if len(sides) == 1 else sides)
    return height, width


def _text(value: Any) -> str:
    text = os.fspath(value)
    _require(isinstance(text, str) and bool(text.strip()))
    user_path(text, "a file or a folder")
    return text


def _device(value: Any) -> str:
    name = str(value).strip().lower()
    _require(bool(re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name)))
    return name


def _seconds(value: Any) -> float:
    if not isinstance(value, str):
        return number("(0, inf)").parse(value.total_seconds() if isinstance(value, timedelta) else value)
    part = r"\s*(\d+(?:\.\d+)?)\s*(h|min|m|s)\s*"
    _require(bool(re.fullmatch(f"(?:{part})+", value.lower())))
    units = {"h": 3600, "min": 60, "m": 60, "s": 1}
    return _seconds(sum(float(amount) * units[unit] for amount, unit in re.findall(part, value.lower())))


def _pace(value: Any) -> tuple[int, ...]:
    counts = tuple(map(whole(0).parse, value.split() if isinstance(value, str) else value))
    _require(len(counts) == PHASES and sum(counts) > 0)
    return counts


def _names(value: Any) -> tuple[str, ...]:
    several = [value] if isinstance(value, str | int) else list(value)
    _require(all(isinstance(name, str | int) and not isinstance(name, bool) and str(name).strip() for name in several))
    return tuple(str(name).strip() for name in several)


def names(placeholder: str) -> Kind:
    """In the shell, the option is given once for each."""
    return Kind(placeholder, "a name or a list of names", _names, repeats=True)


def text(placeholder: str) -> Kind:
    return Kind(placeholder, "a name or a path", _text)


SWITCH = Kind("", "true or false", _switch)
SIZE = Kind("PX|HxW", f"a side or HEIGHTxWIDTH, each from {MIN_SIDE} to {MAX_SIDE} pixels", _size)
DURATION = Kind("45s|10m|2h", "a duration with its unit, such as 45s, 10m or 1h30m", _seconds)
PACE = Kind("COUNTS", f"{PHASES} step counts, as a run with --time records them", _pace)
DEVICE = Kind("auto|cpu|mps|cuda[:N]", "auto, cpu, mps, cuda or cuda:N", _device)
