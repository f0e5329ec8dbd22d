"""What a study asks: from --tricks, --vary or --ladder to comparisons between changes of the base recipe."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import InputError, did_you_mean
from ..recipe import OPTIONS, TRICKS, Request, flag
from ..recipe.kinds import SWITCH, whole
from ..recipe.options import parse_option, parse_options, spell
from ..recipe.table import A_RUN, Trick
from .ladders import LADDERS, Comparison, Values, resnet_depth

DEFAULT_SEEDS = 5
_LARGE_BATCH = 4
_USUALLY_APPLICABLE = 25
_NOT_VARIED = {
    "seed": "every arm runs on the same seeds; raise --seeds",
    "time": "it is the whole study's budget; vary epochs",
    **dict.fromkeys(("pace", "cached_images"), "it only replays a run; vary epochs"),
    "val_fraction": "all arms share one split",
    "task": "the scores would be of different kinds",
}
_SHAPE_THE_BASE = ("model", "backbone", "pretrained")


@dataclass(frozen=True)
class Questions:
    """The arguments of `ablate`, checked, as plain values that can be stored."""

    tricks: list[str] = field(default_factory=list)
    vary: dict[str, list[str]] = field(default_factory=dict)
    ladder: str | None = None
    seeds: int = DEFAULT_SEEDS

    @classmethod
    def parse(
        cls,
        tricks: str | Iterable[str] | None,
        vary: str | Iterable[str] | Mapping[str, Any] | None,
        ladder: str | None,
        seeds: int | str | None,
    ) -> "Questions":
        if ladder is not None and (ladder := ladder.strip().lower()) not in LADDERS:
            raise InputError(f"--ladder must be one of {', '.join(LADDERS)}.{did_you_mean(ladder, LADDERS)}")
        if ladder and (tricks or vary):
            raise InputError("A --ladder has its own steps. Ask for --tricks and --vary in another study.")
        try:
            count = whole(2, 1000).parse(DEFAULT_SEEDS if seeds is None else seeds)
        except ValueError:
            raise InputError(f"--seeds must be from 2 to 1,000, not {seeds!r}: one seed shows no noise.") from None
        names = list(dict.fromkeys(map(_trick_name, _listed(tricks))))
        if tricks is not None and not names:
            raise InputError("--tricks names no trick. Leave it out to try all that apply.")
        return cls(names, _varied(vary), ladder, count)

    @property
    def asks_for_all(self) -> bool:
        return not (self.tricks or self.vary or self.ladder)

    @property
    def expected_arms(self) -> int:
        """Before the base is planned."""
        if self.ladder:
            return LADDERS[self.ladder].arms
        listed = len(self.tricks) + bool(self.tricks) + sum(max(2, len(values)) for values in self.vary.values())
        return listed or _USUALLY_APPLICABLE

    def base(self, request: Request) -> Request:
        """The user's request, with what else the base must have so that every arm can apply."""
        # A recorded pace fixes the steps, so that a larger batch would also train for longer.
        from_file = {name: value for name, value in request.from_file.items() if name not in ("pace", "cached_images")}
        if "pace" in request.options:
            raise InputError("--pace only replays a run. Give a study --epochs or --time.")
        return replace(request, from_file=from_file, options=request.options | parse_options(self._needs(request)))

    def _needs(self, request: Request) -> Values:
        given = request.given
        if both := [name for name, values in self.vary.items() if name in request.options and len(values) > 1]:
            raise InputError(f"{flag(both[0])} is both set and varied. Put its value in the --vary list.")
        if "time" in given and "epochs" in self.vary:
            raise InputError("--time sets every arm's epochs, so they cannot be varied. Leave one of the two out.")
        if self.ladder:
            return LADDERS[self.ladder].needs(request.options, given.get("model"))
        firsts = {name: values[0] for name, values in self.vary.items() if len(values) > 1}
        needed = {name: parse_option(name, firsts[name]) for name in _SHAPE_THE_BASE if name in firsts}
        asked_by: dict[str, str] = {}
        for name in self.tricks:
            trick = _trick(name)
            if trick.on == A_RUN and trick.option not in given:
                raise InputError(f"--tricks {name} needs a run to learn from. Give it as {flag(trick.option)} RUN.")
            own = {"model": trick.off} if trick.option == "model" else {}
            for option, value in (trick.needs | own).items():
                other = asked_by.setdefault(option, name)
                if needed.setdefault(option, value) != value and option == "pretrained":
                    raise InputError(f"--tricks {name} needs {spell(option, value)}, unlike {other}. Study them apart.")
        return {name: value for name, value in needed.items() if name not in given}

    def comparisons(self, base: Values, low_precision: str | None) -> list[Comparison]:
        if self.ladder:
            return LADDERS[self.ladder].steps(base, low_precision)
        if self.asks_for_all:
            toggles = [_toggle(name, base) for name, trick in TRICKS.items() if _is_worth_trying(trick, low_precision)]
            return [toggle for toggle in toggles if not (toggle.on and toggle.off)]
        found = [_toggle(name, base) for name in self.tricks]
        for option, texts in self.vary.items():
            # The others are compared with the first value, and a lone value with the base.
            off, tried = ({option: parse_option(option, texts[0])}, texts[1:]) if len(texts) > 1 else ({}, texts)
            name = flag(option).removeprefix("--")
            for text in tried:
                title = name if len(tried) == 1 and name not in self.tricks else f"{name}={text}"
                found.append(Comparison(title, option, {option: parse_option(option, text)}, off, is_of_values=True))
        return found


def _toggle(name: str, base: Values) -> Comparison:
    """Where the base already uses the trick, at whatever strength, that strength is what is taken away."""
    trick = _trick(name)
    option, now = trick.option, base.get(trick.option)
    if option == "batch_size":
        return Comparison(name, option, on={option: _LARGE_BATCH * base[option]})
    if option == "model":
        if not (depth := resnet_depth(now or "")):
            return Comparison(name, option, impossible="the base is not a plain ResNet, such as --model resnet50.")
        trick = replace(trick, on=f"resnet{depth}{trick.on[-1]}", off=f"resnet{depth}{trick.off[-1]}")
        now = f"{now}b" if now == f"resnet{depth}" else now
    is_an_amount = OPTIONS[option].kind is not SWITCH and not OPTIONS[option].kind.choices and option != "model"
    is_on = now == trick.on or (is_an_amount and now not in (None, trick.off))
    on, off = {} if is_on else {option: trick.on}, {} if now == trick.off else {option: trick.off}
    return Comparison(name, option, on, off)


def _is_worth_trying(trick: Trick, low_precision: str | None) -> bool:
    """An emulated number type would take many times as long as the rest of the study."""
    return not trick.speed_only and (trick.option != "precision" or trick.on == low_precision)


def _trick(name: str) -> Trick:
    if name in TRICKS:
        return TRICKS[name]
    (trick,) = _tricks_of(name).values()
    # Named by its switch, it is the switch that is "with": bias-decay is the opposite of no-bias-decay.
    return Trick(trick.option, True, False, trick.needs) if trick.on is False else trick


def _tricks_of(option: str) -> dict[str, Trick]:
    return {name: trick for name, trick in TRICKS.items() if flag(trick.option) == f"--{option}"}


def _trick_name(text: str) -> str:
    name = text.lower().replace("_", "-").lstrip("-")
    if name in TRICKS or len(_tricks_of(name)) == 1:
        return name
    if name.replace("-", "_") in OPTIONS:
        kinds = f"name one of {', '.join(_tricks_of(name))}, or " if _tricks_of(name) else ""
        raise InputError(f"{name} is an option with many values: {kinds}use --vary {name}=A,B.")
    hint = did_you_mean(name, TRICKS) or f" The tricks are {', '.join(TRICKS)}."
    raise InputError(f"There is no trick named {text!r}.{hint}")


def _listed(given: Any) -> list[str]:
    if isinstance(given, str):
        return [word for part in given.split(",") if (word := part.strip())]
    return [word for part in given or () for word in _listed(part)]


def _varied(vary: str | Iterable[str] | Mapping[str, Any] | None) -> dict[str, list[str]]:
    lines = [vary] if isinstance(vary, str) else vary or ()
    pairs = lines.items() if isinstance(lines, Mapping) else [line.partition("=")[::2] for line in lines]
    found: dict[str, list[str]] = {}
    for key, values in pairs:
        option = key.strip().lstrip("-").lower().replace("-", "_")
        many: Sequence[Any] = _listed(values) if isinstance(values, str) else values
        texts = [_as_text(value) for value in (many if isinstance(many, Iterable) else [many])]
        if not texts:
            raise InputError(f"--vary {key} has no values. Write it as --vary lr=0.1,0.01.")
        if option in _NOT_VARIED:
            raise InputError(f"{flag(option)} cannot be varied: {_NOT_VARIED[option]}.")
        for text in texts:
            parse_option(option, text)
        found.setdefault(option, []).extend(texts)
    return found


def _as_text(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
