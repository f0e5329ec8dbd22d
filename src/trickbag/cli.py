"""The command line: parses, calls the Python API, prints."""

import argparse
import atexit
import gc
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn

import trickbag

from .errors import InputError, TrainingDiverged, did_you_mean
from .interrupts import Terminated, handling, interrupt
from .recipe import OPTIONS, PRESETS, flag
from .recipe.kinds import SWITCH
from .recipe.options import MAY_CHANGE

_DATA = "class folders, a CSV of paths and labels, a folder with metadata.csv, VOC or COCO boxes, masks, or demo"
_MODEL = "a run folder or an .onnx file"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    top = _Parser(prog="trickbag", description=trickbag.__doc__, epilog="To begin: trickbag train demo")
    top.add_argument("--version", action="version", version=f"trickbag {trickbag.__version__}")
    commands = top.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, usage: str) -> _Parser:
        parser = commands.add_parser(
            name,
            help=summary,
            description=summary,
            usage=" ".join(filter(None, ("trickbag", name, usage, "[options]"))),
            allow_abbrev=False,
        )
        parser.add_argument("--json", action="store_true", help="Print one JSON document.")
        return parser

    train = command(
        "train", "Train a classifier, a detector or a segmenter. What you leave unset is chosen, and printed.", "DATA"
    )
    ablate = command("ablate", "Find out which tricks help on your data, with honest intervals.", "DATA")
    ablate.add_argument("--tricks", metavar="A,B", action="append", help="By default all that apply.")
    ablate.add_argument("--vary", metavar="OPTION=A,B", action="append", help="Compare values with the first.")
    ablate.add_argument("--ladder", metavar="NAME", help="The paper's efficient, tweaks or refinements.")
    ablate.add_argument("--seeds", metavar="N", help="Runs of each arm; by default 5.")
    for parser in (train, ablate):
        _add_training_arguments(parser)

    resume = command("resume", "Carry on an interrupted run or study.", "RUN")
    resume.add_argument("run", metavar="RUN", help="a run folder")
    resume.add_argument("--data", metavar="DATA", help="Where the run's data is now, if it has moved.")
    for name in MAY_CHANGE:
        resume.add_argument(flag(name), metavar=OPTIONS[name].kind.placeholder, help=OPTIONS[name].help)

    check = command("check", "Find unreadable files, duplicates, leaks and conflicting labels.", "DATA")
    check.add_argument("data", metavar="DATA", help=_DATA)

    evaluate = command("eval", "Score a model on labelled images.", "MODEL DATA")
    evaluate.add_argument("model", metavar="MODEL", help=_MODEL)
    evaluate.add_argument("data", metavar="DATA", help=_DATA)
    evaluate.add_argument("--split", metavar="NAME", help="train, val, test or all.")

    predict = command("predict", "Label images.", "MODEL PATH...")
    predict.add_argument("model", metavar="MODEL", help=_MODEL)
    predict.add_argument("paths", metavar="PATH", nargs="+", help="files or folders")
    predict.add_argument(
        "--out", metavar="FOLDER", help="For drawn boxes and masks; by default a new one by the model."
    )
    predict.add_argument("--min-score", metavar="X", help="The least score of a detector's boxes; by default 0.5.")
    for parser in (evaluate, predict):
        parser.add_argument("--device", default="auto", help=OPTIONS["device"].help)

    export = command("export", "Fuse a run and write it as one checked ONNX file.", "RUN")
    export.add_argument("run", metavar="RUN", help="a run folder")
    export.add_argument("--out", metavar="FILE.onnx", help="By default in the run folder.")
    export.add_argument("--int8", action="store_true", help="Quantise, if that loses at most 1 point.")
    export.add_argument("--data", metavar="DATA", help="Where the run's data is now, if it has moved.")

    cache = command("cache", "Show the cache of decoded images.", "")
    cache.add_argument("--clear", action="store_true", help="Remove all that no running process uses.")
    return top, commands.choices


def _add_training_arguments(parser: _Parser) -> None:
    parser.add_argument("data", metavar="DATA", help=_DATA)
    parser.add_argument("--out", metavar="FOLDER", help="By default a new one under runs/.")
    parser.add_argument("--recipe", metavar="NAME|FILE", help=f"{', '.join(PRESETS)}, or a TOML file of options.")
    groups = {name: parser.add_argument_group(name) for name in dict.fromkeys(o.group for o in OPTIONS.values())}
    for name, option in OPTIONS.items():
        shape: dict[str, Any] = {"metavar": option.kind.placeholder}
        shape = {"action": argparse.BooleanOptionalAction} if option.kind is SWITCH else shape
        groups[option.group].add_argument(flag(name), help=option.help, **shape)


def _parse(arguments: Sequence[str]) -> dict[str, Any]:
    top, commands = _parsers()
    if arguments and not arguments[0].startswith("-") and arguments[0] not in commands:
        hint = did_you_mean(arguments[0], commands) or f" The commands are {', '.join(commands)}."
        raise InputError(f"There is no command named {arguments[0]!r}.{hint}")
    parsed, unknown = top.parse_known_args(arguments or ["--help"])
    parser = commands.get(parsed.command, top)
    if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
        known = [name.removeprefix("--") for name in parser._option_string_actions if name.startswith("--")]
        hint = did_you_mean(flags[0].lstrip("-"), known, "--") or f" See `{parser.prog} --help`."
        raise InputError(f"There is no option {flags[0]}.{hint}")
    if unknown:
        parser.error(f"one argument too many: {unknown[0]}")
    return vars(parsed)


def _execute(command: str, arguments: dict[str, Any]) -> Any:
    if command == "cache":
        from .data.housekeeping import cache_status

        return cache_status(**arguments)
    if command == "predict":
        model = trickbag.load(arguments.pop("model"), device=arguments.pop("device"))
        return model.predict(arguments.pop("paths"), draw=True, **arguments)
    result = getattr(trickbag, "evaluate" if command == "eval" else command)(**arguments)
    return result if isinstance(result, dict) else result.metrics | {"run": str(result.path)}


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Whatever a library prints must not land in the result. Gloo and NCCL print from C++, past sys.stdout."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # The process is ours, and a last search for garbage would delay its end by a second.
        atexit.register(gc.freeze)
        arguments = sys.argv[1:]
    try:
        parsed = _parse(arguments)
        command, as_json = parsed.pop("command"), parsed.pop("json")
        with _stdout_to_stderr(), handling(interrupt, signal.SIGTERM):
            result = _execute(command, parsed)
        from .summaries import summarize
        from .team import launched_team

        if launched_team().is_leader:
            print(json.dumps(result) if as_json else summarize(command, result), flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (InputError, OSError, TrainingDiverged) as error:
        from .console import note

        note(f"Error: {error}")
        return 1 if isinstance(error, TrainingDiverged) else 2
    except KeyboardInterrupt as stop:
        print("Interrupted.", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
    return 0
