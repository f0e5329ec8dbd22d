"""What a network's output means for a task: as an answer, and against the labels. Imports no PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from ..data.index import Index
from ..data.preprocess import Source
from ..runs.metadata import Metadata
from ..tasks import outputs_class

_MAX_JACKKNIFE_BLOCKS = 20


class PredictOptions(NamedTuple):
    min_score: float | None
    probabilities: bool
    save: Callable[[Image.Image, Source, str], str] | None  # Writes a picture with a file ending, and gives its path.


class Outputs(ABC):
    """An *output* is what the network gives for one image. A *result* is what scoring needs of it and its labels."""

    model_noun: ClassVar[str]  # Such as "classifier".
    metric: ClassVar[str]  # The headline score's key.
    metric_title: ClassVar[str]
    metric_unit: ClassVar[str] = "%"
    higher_is_better: ClassVar[bool] = True
    answer_key: ClassVar[str]  # The key that only this task's predictions have.
    min_classes: ClassVar[int] = 2
    default_min_score: ClassVar[float | None] = None  # None if --min-score has no meaning.
    draws: ClassVar[bool] = False  # Whether `predict` can write pictures.
    labels_fit_split_file: ClassVar[bool] = True  # If not, `export` reads them from the data again.
    onnx_output: ClassVar[tuple[str, str]] = "output", "the network's output"  # Its name and its meaning.
    onnx_takes_batches: ClassVar[bool] = True
    int8_obstacle: ClassVar[str | None] = None

    def __init__(self, metadata: Metadata) -> None:
        self.metadata, self.classes = metadata, metadata.classes
        self.numbers = {name: number for number, name in enumerate(metadata.classes)}

    @abstractmethod
    def predict(self, output: np.ndarray, source: Source, options: PredictOptions) -> dict[str, Any]:
        """What `trickbag.predict` returns for the image, less its path."""

    @abstractmethod
    def compare(self, output: np.ndarray, sample: Any) -> Any:
        """The image's result."""

    @abstractmethod
    def scores(self, results: Sequence[Any]) -> dict[str, Any]:
        """`metric`, the number of `images`, and any others."""

    @classmethod
    def describe_scores(cls, scores: Mapping[str, Any]) -> str:
        return f"{scores[cls.metric]:.2f} {cls.metric_title} on {scores['images']:,} images"

    @classmethod
    def describe_prediction(cls, prediction: Mapping[str, Any]) -> list[list[str]]:
        """Rows of cells for the terminal."""
        return [[str(prediction[cls.answer_key])]]

    def decisions(self, output: np.ndarray) -> np.ndarray:
        """The classes that the output chooses. An export must mostly choose the same."""
        return output.argmax(0).ravel().astype(np.min_scalar_type(len(output)))

    def stable_values(self, output: np.ndarray) -> np.ndarray:
        """The numbers that a float export must reproduce."""
        return output

    def pseudo_values(self, results: Sequence[Any]) -> list[float]:
        """Jackknife values of fixed blocks of images, which vary as the score would. Centred on the score."""
        whole, blocks = self.scores(results)[self.metric], min(_MAX_JACKKNIFE_BLOCKS, len(results))
        if blocks < 2:
            return [whole]
        block_of = np.arange(len(results)) * blocks // len(results)
        others = ([results[at] for at in np.flatnonzero(block_of != block).tolist()] for block in range(blocks))
        without = np.array([self.scores(rest)[self.metric] for rest in others])
        return (whole + (blocks - 1) * (without.mean() - without)).tolist()

    @classmethod
    def metric_drop(cls, before: Mapping[str, Any], after: Mapping[str, Any]) -> float:
        """By how much the second scores are worse."""
        return (before[cls.metric] - after[cls.metric]) * (1 if cls.higher_is_better else -1)


def outputs_for(metadata: Metadata, index: Index | None = None) -> Outputs:
    """The masks of `index` may paint a class otherwise than the model's training masks did."""
    return outputs_class(metadata.task)(replace(metadata, legend=index.legend) if index else metadata)
