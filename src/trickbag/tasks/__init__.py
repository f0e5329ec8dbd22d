"""The table of tasks. Each has a folder here, and no code outside that folder asks for it by name.

A row names two classes, which are imported on first use: the task's `Outputs`, which needs no PyTorch, and its `Task`.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from ..errors import InputError

if TYPE_CHECKING:
    from ..inference.outputs import Outputs
    from ..training.task import Task


class TaskEntry(NamedTuple):
    outputs: str  # Each as "package.module:Class".
    task: str


TASKS = {
    "classify": TaskEntry(
        f"{__name__}.classification.outputs:Labels", f"{__name__}.classification.task:Classification"
    ),
    "detect": TaskEntry(f"{__name__}.detection.outputs:Boxes", f"{__name__}.detection.task:Detection"),
    "segment": TaskEntry(f"{__name__}.segmentation.outputs:Masks", f"{__name__}.segmentation.task:Segmentation"),
}
DEFAULT_TASK = next(iter(TASKS))


def outputs_class(task: str) -> "type[Outputs]":
    return resolve_name(_entry(task).outputs)


def task_class(task: str) -> "type[Task]":
    return resolve_name(_entry(task).task)


def _entry(task: str) -> TaskEntry:
    if task not in TASKS:
        raise InputError(f"The task {task!r} is not one of {', '.join(TASKS)}. Upgrade trickbag, or add it to TASKS.")
    return TASKS[task]
