"""The docs say what the code does."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from trickbag import tricks
from trickbag.recipe import PRESETS, TRICKS, flag
from trickbag.tasks import TASKS

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/trickbag"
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
    packages = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").split("## Packages")[1].split("##")[0]
    table = re.findall(r"^\| (`.*?) \|", packages, re.MULTILINE)
    row = {name: number for number, cell in enumerate(table) for name in re.findall(r"`(\w+)", cell)}
    for path in SOURCE.glob("*/**/*.py"):
        package, *below = path.relative_to(SOURCE).parts
        imports = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
        used = {node.module or node.names[0].name for node in imports if node.level > len(below)}
        assert all(row[name.split(".")[0]] > row[package] for name in used - {"__version__", "tasks"}), path
        assert not any(name.startswith("tasks.") for name in used), path
        assert not (package in ("tricks", "reparam") and used), path


def test_only_its_folder_and_its_readers_name_a_task():
    for path in SOURCE.rglob("*.py"):
        tree = ast.parse(path.read_bytes())
        in_comparisons = [part for node in ast.walk(tree) if isinstance(node, ast.Compare) for part in ast.walk(node)]
        is_free = path.is_relative_to(SOURCE / "tasks") or path.parent.name == "readers"
        looked_at = in_comparisons if is_free else ast.walk(tree)
        assert not [node for node in looked_at if isinstance(node, ast.Constant) and node.value in TASKS], path


def test_each_tasks_outputs_need_no_pytorch():
    code = "import sys; from trickbag.tasks import *; [*map(outputs_class, TASKS)]; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_files_that_the_architecture_names_exist():
    for name in re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text(encoding="utf-8")):
        assert (ROOT / name).exists() or any(SOURCE.rglob(name.rstrip("/"))), name
