"""The examples in the README and the docs run in order, on tiny stand-ins for their data, networks and lengths."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import timm
import torch
from pictures import make_classes
from rectangles import make_boxes, make_masks, write
from torch.distributed.run import get_args_parser

import trickbag
from trickbag.ablation.questions import Questions
from trickbag.cli import main
from trickbag.cli.arguments import parse
from trickbag.data.readers import read_index
from trickbag.recipe import Draft, Request

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL = {"pretrained": False, "size": 16, "epochs": 1, "time": None, "batch_size": 4, "accumulate": None}
STAND_INS = ["sprint16", "sprint24"]
SMALL_HEAD = {"size": "32x64", "head_width": 8}
# What a page takes for granted, where none of its own examples makes it.
RUNS = {"export.md": ["photos"], "transfer.md": ["photos", "plain", "mixup"]}


def examples(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def is_shell(language, text):
    return language == "sh" or text.startswith("trickbag ")


def stand_ins(names):
    assert all(name in STAND_INS or timm.is_model(name) for name in names), names
    return STAND_INS[: max(1, len(names))]


def made_small(command):
    def run(data, *, recipe=None, out=None, **given):
        options = {name: value for name, value in given.items() if value is not None}
        study = {name: options.pop(name, None) for name in ("tricks", "vary", "ladder", "seeds")}
        asked, request = Questions.parse(**study), Request.parse(options, recipe)  # Each must be right as written.
        network = "model" if read_index(data).task == "classify" else "backbone"
        options |= SMALL | (SMALL_HEAD if network == "backbone" else {})
        if "backbone" in (*options, *asked.vary):
            options["pretrained"] = None
        elif "model" not in asked.vary:
            (options[network],) = stand_ins(list(filter(None, [getattr(Draft(request), network)])))
        if command.__name__ == "ablate":
            vary = {name: stand_ins(values) if name == "model" else values for name, values in asked.vary.items()}
            tricks = ["flip"] if asked.asks_for_all else asked.tricks[:1]
            options |= {"tricks": tricks or None, "vary": vary, "ladder": asked.ladder, "seeds": 2}
        return command(data, recipe=recipe, out=out, **options)

    return run


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    photos = make_classes(root / "photos", {"red": 5, "blue": 5})
    for name in ("imagenet", "data/photos", "new", "more"):
        shutil.copytree(photos, root / name)
    for name in ("new.jpg", "a.jpg", "scans/007.png"):
        (root / name).parent.mkdir(exist_ok=True)
        shutil.copy(photos / "red/0.png", root / name)
    shutil.copy(photos / "blue/0.png", root / "scans/008.png")
    for name in ("boxes", "cells"):
        make_boxes(root / name, {"train": 4, "valid": 2})
    make_masks(root / "streets", {"train": 4, "val": 2})
    return root


@pytest.fixture
def workplace(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    monkeypatch.setenv("TRICKBAG_CACHE", str(tmp_path / "cache"))  # One example clears it.
    for name in ("train", "ablate"):
        monkeypatch.setattr(trickbag, name, made_small(getattr(trickbag, name)))


def run_line(line):
    """Absolute paths become relative ones, and ranks become one process."""
    line = re.sub(r"\$\(\w+\)|\$\w+", "1", line)
    words = [re.sub(r"^(\w+=)?/", r"\1", word) for word in shlex.split(line, comments=True)]
    words = words[1:] if words[:1] in (["export"], ["srun"]) else words
    with pytest.MonkeyPatch.context() as patch:
        while words and "=" in words[0]:
            name, _, value = words.pop(0).partition("=")
            assert any(name in path.read_text(encoding="utf-8") for path in ROOT.glob("src/**/*.py")), name
            patch.setenv(name, value)
        match words:
            case ["trickbag", *arguments]:
                assert main(arguments) == 0, line
            case ["torchrun", *arguments]:
                launch = get_args_parser().parse_args(arguments)
                assert (launch.module, launch.training_script) == (True, "trickbag")
                _, given = parse(launch.training_script_args)
                shutil.rmtree(given["out"], ignore_errors=True)  # These examples are alternatives.
                assert main(launch.training_script_args) == 0, line
            case ["make", target]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text()
            case ["python", script, *arguments]:
                source = (ROOT / script).read_text(encoding="utf-8")
                assert all(f'"{word}"' in source for word in arguments if word.startswith("--")), line
            case _:
                assert words[:1] in ([], ["pip"], ["source"]), f"No test knows how to run: {line}"


def run_example(language, text, names):
    if is_shell(language, text):
        for line in text.replace("\\\n", " ").splitlines():
            run_line(line)
    elif language == "python":
        exec(text, names)
    elif language == "toml":
        trickbag.train("photos", recipe=write(Path("example.toml"), text))
    elif language == "csv":
        assert len(read_index(write(Path("example.csv"), text)).samples) == len(text.splitlines()) - 1


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page):
    for name in RUNS.get(page.name, []):
        trickbag.train("photos", out=f"runs/{name}")
    net = trickbag.create_model("test_resnet").eval()
    names = {"trickbag": trickbag, "net": net, "example_input": torch.rand(2, 3, 32, 32)}
    for language, text in examples(page):
        run_example(language, text, names)
