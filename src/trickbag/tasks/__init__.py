"""The table of tasks. Each has a folder here, and no code outside that folder asks for it by name.

A row names two classes, which are imported on first use: the task's `Outputs`, which needs no PyTorch, and its `Task`.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import InputError

if TYPE_CHECKING:
    from ..inference.outputs import Outputs
    from ..training.task import Task


class TaskEntry(NamedTuple):
    outputs: str  # Each as "package.module:Class". A leading dot stands for this package.
    task: str


TASKS = {
    "classify": TaskEntry(".classification.outputs:Labels", ".classification.task:Classification"),
    "detect": TaskEntry(".detection.outputs:Boxes", ".detection.task:Detection"),
    "segment": TaskEntry(".segmentation.outputs:Masks", ".segmentation.task:Segmentation"),
}
DEFAULT_TASK = next(iter(TASKS))


def outputs_class(task: str) -> "type[Outputs]":
    return _load(task, "outputs")


def task_class(task: str) -> "type[Task]":
    return _load(task, "task")


def _load(task: str, part: str) -> Any:
    if task not in TASKS:
        raise InputError(f"The task {task!r} is not one of {', '.join(TASKS)}. Upgrade trickbag, or add it to TASKS.")
    name = getattr(TASKS[task], part)
    return resolve_name(__name__ + name if name.startswith(".") else name)
