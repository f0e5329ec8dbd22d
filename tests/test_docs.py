"""The docs say what the code does."""

import ast
import re
import runpy
from pathlib import Path

import pytest

from trickbag import tricks
from trickbag.recipe import PRESETS, TRICKS, flag

ROOT = Path(__file__).parents[1]
TRICKS_PAGE = (ROOT / "docs/tricks.md").read_text(encoding="utf-8")


def test_the_options_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts/list_options.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"]()


def test_each_trick_and_recipe_has_its_row():
    rows = dict(re.findall(r"^\| `(\w[\w-]*)` \| (.*?) \|", TRICKS_PAGE, re.MULTILINE))
    assert rows.keys() == TRICKS.keys() | PRESETS.keys()
    for name, trick in TRICKS.items():
        assert flag(trick.option) in rows[name].replace("--no-", "--")
        assert set(re.findall(r"; `(\w+)`", rows[name])) <= set(tricks.__all__)


def test_the_example_loop_trains():
    (example,) = re.findall(r"```python\n(.*?)```", TRICKS_PAGE, re.DOTALL)
    exec(example, names := {})
    assert names["model"].layer1[0].bn2.weight.abs().min() > 0


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / path if path else page).read_text(encoding="utf-8")
        headings = [
            heading.lower().replace(" ", "-").replace("'", "")
            for heading in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        ]
        assert not anchor or anchor in headings


def test_imports_run_down_the_architectures_table():
    table = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), re.MULTILINE)
    row = {name: number for number, cell in enumerate(table) for name in re.findall(r"`(\w+)", cell)}
    source = ROOT / "src/trickbag"
    for path in source.glob("*/**/*.py"):
        package, *below = path.relative_to(source).parts
        imports = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
        used = {(node.module or node.names[0].name).split(".")[0] for node in imports if node.level > len(below)}
        assert all(row[name] > row[package] for name in used - {"__version__"}), path
        assert not (package in ("tricks", "reparam") and used), path
