"""The commands' arguments, their help, and what to say when they are wrong."""

import argparse
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NoReturn

import trickbag

from ..errors import InputError, did_you_mean
from ..recipe import OPTIONS, flag
from ..recipe.kinds import SWITCH, SWITCH_WORDS
from ..recipe.options import MAY_CHANGE, READING, our_name
from ..recipe.presets import PRESETS

_POSITIONALS = {
    "DATA": "Class folders, a CSV of paths and labels, a folder with metadata.csv, VOC or COCO boxes, masks, or demo.",
    "MODEL": "A run folder, or an exported .onnx file.",
    "RUN": "A run folder.",
    "PATH": "Images, or folders of them.",
}
_EXAMPLES = {
    "check": ["photos/"],
    "train": [
        "photos/",
        "photos/ --time 10m",
        "photos/ --model resnet50 --size 224 --epochs 20",
        "photos/ --no-pretrained --teacher runs/photos",
    ],
    "ablate": ["photos/ --time 1h", "photos/ --tricks mixup,ema --vary lr=0.001,0.003"],
    "resume": ["runs/photos"],
    "eval": ["runs/photos photos/"],
    "predict": ["runs/photos new.jpg more/"],
    "export": ["runs/photos --int8"],
    "cache": ["--clear"],
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(words: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command's name, and its arguments by their names in Python. Asked for help, it prints that and exits."""
    top, commands = _parsers()
    if not words or words[0] == "help":
        words = [*words[1:], "--help"]
    name, *rest = words
    name = "eval" if name == "evaluate" else name  # Its name in Python.
    if name.startswith("-"):
        top.parse_known_args([name])  # --help and --version end here.
        top.error(f"the command comes first, before {name}")
    if name not in commands:
        hint = did_you_mean(name, commands) or f" The commands are {', '.join(commands)}."
        raise InputError(f"There is no command named {name!r}.{hint}")
    parsed, extra = commands[name].parse_known_intermixed_args(rest)
    if extra:
        _refuse(commands[name], rest, extra)
    return name, vars(parsed)


def _refuse(parser: _Parser, words: list[str], extra: list[str]) -> NoReturn:
    usage = parser.format_usage().removeprefix("usage: ").strip()
    options = [name.removeprefix("--") for name in parser._option_string_actions if name.startswith("--")]
    for word in extra:
        if word.startswith("-"):
            written = word.partition("=")[0]
            if written.lstrip("-").upper() in usage.split():
                raise InputError(f"There is no option {written}: it is given by its place, as in `{usage}`.")
            hint = did_you_mean(our_name(written), options, "--") or f" See `{parser.prog} --help`."
            raise InputError(f"There is no option {written}.{hint}")
    for word, value in pairwise(words):
        name = word.removeprefix("--").removeprefix("no-").replace("-", "_")
        if name in OPTIONS and OPTIONS[name].kind is SWITCH and value.lower() in SWITCH_WORDS:
            raise InputError(f"{word} takes no value. Write {flag(name)} or {flag(f'no_{name}')}.")
    raise InputError(f"{extra[0]} is one argument too many for `{usage}`.")


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    top = _Parser(
        prog="trickbag",
        description=trickbag.__doc__,
        epilog="Each command has its own --help. To begin: trickbag train demo",
    )
    top.add_argument("--version", action="version", version=f"trickbag {trickbag.__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND")

    def command(usage: str, summary: str) -> _Parser:
        name, *positionals = usage.split()
        parser = commands.add_parser(
            name,
            help=summary,
            description=summary,
            usage=f"trickbag {usage} [options]",
            epilog="\n  ".join(["examples:", *(f"trickbag {name} {example}" for example in _EXAMPLES[name])]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        for word in positionals:
            if word == "PATH...":
                parser.add_argument("images", metavar="PATH", nargs="+", help=_POSITIONALS["PATH"])
            else:
                parser.add_argument(word.lower(), metavar=word, help=_POSITIONALS[word])
        parser.add_argument("--json", action="store_true", help="Print the result as one JSON document.")
        return parser

    check = command("check DATA", "Find unreadable files, duplicates, leaks and conflicting labels.")
    for name in READING:
        _add_option(check, name)

    train = command("train DATA", "Train a classifier, a detector or a segmenter.")
    ablate = command("ablate DATA", "Find out which tricks help on your data, with error bars.")
    ablate.add_argument(
        "--tricks", metavar="A,B", action="append", help="The tricks to try; by default all that apply."
    )
    ablate.add_argument("--vary", metavar="OPTION=A,B", action="append", help="Compare values with the first.")
    ablate.add_argument("--ladder", metavar="NAME", help="The paper's steps: efficient, tweaks or refinements.")
    ablate.add_argument("--seeds", metavar="N", help="How often each variant is trained; by default 5.")
    for parser in (train, ablate):
        _add_recipe(parser)

    resume = command("resume RUN", "Carry on an interrupted run or study.")
    for name in MAY_CHANGE:
        _add_option(resume, name)

    evaluate = command("eval MODEL DATA", "Score a model on labelled images.")
    evaluate.add_argument(
        "--split",
        metavar="NAME",
        help="train, val, test or all; by default the first of val, test and all that exists.",
    )

    for name in ("masks", "ignore"):
        _add_option(evaluate, name)
    predict = command("predict MODEL PATH...", "Label images, or find their boxes or masks.")
    predict.add_argument(
        "--out", metavar="FOLDER", help="Where boxes and masks are drawn; by default a new folder by the model."
    )
    predict.add_argument("--min-score", metavar="X", help="The least score of a detector's boxes; by default 0.5.")
    predict.set_defaults(draw=True)
    for parser in (evaluate, predict):
        _add_option(parser, "device", default="auto")

    export = command("export RUN", "Fuse a run and write it as one checked ONNX file.")
    export.add_argument("--out", metavar="FILE.onnx", help="By default model.onnx or model.int8.onnx in the run.")
    export.add_argument("--int8", action="store_true", help="Quantise, if that loses at most 1 point.")
    for parser in (resume, export):
        parser.add_argument("--data", metavar="DATA", help="Where the run's data is now, if it has moved.")

    cache = command("cache", "Show or clear the cache of decoded images.")
    cache.add_argument("--clear", action="store_true", help="Remove all that no running process uses.")
    return top, commands.choices


def _add_recipe(parser: _Parser) -> None:
    parser.add_argument("--out", metavar="FOLDER", help="By default a new one under runs/.")
    parser.add_argument(
        "--recipe",
        metavar="NAME|FILE",
        help=f"{', '.join(PRESETS)}; a TOML file of the options below; or a run or a study to take them from. "
        "What you leave unset is chosen for your data, and printed.",
    )
    groups = {name: parser.add_argument_group(name) for name in dict.fromkeys(o.group for o in OPTIONS.values())}
    for name, option in OPTIONS.items():
        _add_option(groups[option.group], name)


def _add_option(parser: Any, name: str, default: str | None = None) -> None:
    option = OPTIONS[name]
    if option.kind is SWITCH:
        parser.add_argument(flag(name), help=option.help, action=argparse.BooleanOptionalAction)
    else:
        action = "append" if option.kind.repeats else "store"
        parser.add_argument(
            flag(name), help=option.help, metavar=option.kind.placeholder, default=default, action=action
        )
