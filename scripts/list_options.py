"""Write docs/options.md from the recipe's own declarations."""

from itertools import groupby
from pathlib import Path

from trickbag.recipe import OPTIONS, flag

PAGE = Path(__file__).parents[1] / "docs" / "options.md"
INTRODUCTION = """# Options

Each option has one name in the shell (`--label-smoothing 0.1`), in Python (`label_smoothing=0.1`) and in a recipe
file (`label-smoothing = 0.1`). A switch is turned off with its `--no-` form. What you leave unset, trickbag
[chooses](training.md#what-trickbag-chooses). `scripts/list_options.py` writes this page.
"""


def page():
    lines = [INTRODUCTION]
    for group, options in groupby(OPTIONS.items(), key=lambda item: item[1].group):
        lines += [f"## {group.capitalize()}\n", "| Option | Takes | Meaning |", "|---|---|---|"]
        lines += [f"| `{flag(name)}` | {option.kind.expects} | {option.help} |" for name, option in options]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
