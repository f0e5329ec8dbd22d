"""Write docs/options.md from the recipe's own declarations."""

from itertools import groupby
from pathlib import Path

from trickbag.recipe import OPTIONS, flag
from trickbag.recipe.kinds import SWITCH

PAGE = Path(__file__).parents[1] / "docs" / "options.md"
INTRODUCTION = """# Options

These are the options of `train` and `ablate`. Each has one name in the shell (`--label-smoothing 0.1`), in Python
(`label_smoothing=0.1`) and in a recipe file (`label-smoothing = 0.1`). Outside the shell a switch is true or false
(`flip=False`), and a duration may be a number of seconds. What you leave unset, trickbag
[chooses](training.md#what-trickbag-chooses). `scripts/list_options.py` writes this page.
"""


def row(name, option):
    takes = f"nothing; `{flag(f'no_{name}')}` turns it off" if option.kind is SWITCH else option.kind.expects
    return f"| `{flag(name)}` | {takes} | {option.help} |"


def page():
    lines = [INTRODUCTION]
    for group, options in groupby(OPTIONS.items(), key=lambda item: item[1].group):
        lines += [f"## {group.capitalize()}\n", "| Option | Takes | Meaning |", "|---|---|---|"]
        lines += [*(row(name, option) for name, option in options), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
