"""Kinds of option value. Each reads text from a shell and native values from Python or TOML alike."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

SMALLEST_SIDE, LARGEST_SIDE = 8, 4096


@dataclass(frozen=True)
class Kind:
    placeholder: str
    expects: str
    parse: Callable[[Any], Any]  # Raises ValueError, TypeError or KeyError on a value of another kind.
    choices: tuple[str, ...] = ()


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _real(value: Any) -> float:
    _require(isinstance(value, str | Real) and not isinstance(value, bool))
    return float(value)


def _integer(value: Any) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    _require(_real(value).is_integer())
    return int(_real(value))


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
    def parse(value: Any) -> str:
        name = str(value).strip().lower()
        _require(name in names)
        return name

    return Kind("|".join(names), f"one of {', '.join(names)}", parse, names)


def _switch(value: Any) -> bool:
    words = {"true": True, "yes": True, "on": True, "1": True}
    words |= {"false": False, "no": False, "off": False, "0": False}
    return words[str(value).strip().lower()]


def _size(value: Any) -> tuple[int, int]:
    sides = re.split("[x\N{MULTIPLICATION SIGN}]", value.lower()) if isinstance(value, str) else value
    sides = list(sides) if isinstance(sides, list | tuple) else [sides]
    height, width = map(whole(SMALLEST_SIDE, LARGEST_SIDE).parse, sides * 2 if len(sides) == 1 else sides)
    return height, width


def _text(value: Any) -> str:
    text = os.fspath(value)
    _require(isinstance(text, str) and bool(text.strip()))
    return text


def _device(value: Any) -> str:
    name = str(value).strip().lower()
    _require(bool(re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name)))
    return name


def text(placeholder: str) -> Kind:
    return Kind(placeholder, "a name or a path", _text)


SWITCH = Kind("", "true or false", _switch)
SIZE = Kind("PX|HxW", f"a side or HEIGHTxWIDTH, each from {SMALLEST_SIDE} to {LARGEST_SIDE} pixels", _size)
DEVICE = Kind("DEVICE", "auto, cpu, mps, cuda or cuda:N", _device)
