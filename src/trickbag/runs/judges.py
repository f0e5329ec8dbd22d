"""Scores any task's outputs, one image at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.annotations import AnnotatedIndex
from ..data.index import Index, Sample
from .boxes import BoxInterpreter
from .interpreter import Interpreter
from .masks import MaskInterpreter
from .metadata import Metadata
from .metrics import label_places, scores_from_places


class LabelJudge:
    metric = "top1"

    def __init__(self, metadata: Metadata) -> None:
        self.numbers = {name: number for number, name in enumerate(metadata.classes)}

    def finding(self, output: np.ndarray, sample: Sample) -> tuple[int, int]:
        """The label's place among the answers, and the label: all the logits would fill the memory."""
        label = self.numbers[sample.label]
        return int(label_places(output[None], np.array([label]))[0]), label

    def scores(self, findings: Sequence[tuple[int, int]]) -> dict[str, Any]:
        places, labels = np.array(findings).T
        return scores_from_places(places, labels, len(self.numbers))


def interpreter_for(metadata: Metadata) -> Interpreter:
    return BoxInterpreter(metadata) if metadata.task == "detect" else MaskInterpreter(metadata)


def judge_for(metadata: Metadata, index: Index) -> LabelJudge | Interpreter:
    """The data's masks may paint a class otherwise than the model's training masks did."""
    return (
        interpreter_for(replace(metadata, legend=index.legend))
        if isinstance(index, AnnotatedIndex)
        else LabelJudge(metadata)
    )
