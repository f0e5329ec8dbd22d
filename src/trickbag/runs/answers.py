"""From a network's output to what `predict` returns, and to the pictures that it writes."""

import os
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..data.decode import decode, upright_size
from ..data.preprocess import Source
from ..errors import InputError
from ..recipe.kinds import number
from .boxes import MIN_SCORE
from .folder import numbered
from .judges import interpreter_for
from .masks import MaskInterpreter
from .metadata import Metadata
from .metrics import softmax

_DEFAULT_FOLDER = "predictions"
_SHARP_ENOUGH = 1200  # A larger photo is decoded smaller, to be drawn on.
_MAX_STEM = 200


class Answers:
    def __init__(self, metadata: Metadata, min_score: float | str | None, probabilities: bool) -> None:
        if min_score is not None and metadata.task != "detect":
            raise InputError("--min-score cannot apply: it chooses among a detector's boxes.")
        try:
            self.min_score = number("[0, 1]").parse(MIN_SCORE if min_score is None else min_score)
        except ValueError:
            raise InputError(f"--min-score must be a number from 0 to 1, not {min_score!r}.") from None
        self.metadata, self.interpreter = metadata, None if metadata.task == "classify" else interpreter_for(metadata)
        self.has_probabilities = probabilities
        self.folder: Path | None = None
        self._repeats: dict[str, int] = {}

    def draw_into(self, out: str | os.PathLike[str] | None, model: Path, data_folders: list[Path]) -> None:
        """Without `out`, into a new folder in the run or beside the file."""
        if not self.interpreter:
            raise InputError("--out cannot apply: a classifier draws no pictures.")
        home = Path(out).expanduser() if out is not None else model if model.is_dir() else model.parent
        for data in data_folders:
            if home.resolve().is_relative_to(data.resolve()):
                if out is not None:
                    raise InputError(f"{home} lies in {data}, which is never written to. Choose another --out.")
                home = data.resolve().parent
        free = (home / numbered(_DEFAULT_FOLDER, n) for n in count(1))
        self.folder = home if out is not None else next(folder for folder in free if not folder.exists())

    def result(self, source: Source, output: np.ndarray) -> dict[str, Any]:
        path = source if isinstance(source, str) else None
        if not self.interpreter:
            chances, classes = softmax(output[None])[0], self.metadata.classes
            best = {"path": path, "label": classes[chances.argmax()], "probability": float(chances.max())}
            if not self.has_probabilities:
                return best
            return best | {"probabilities": dict(zip(classes, chances.tolist(), strict=True))}
        shape = (path and upright_size(path)) or decode(source).image.size[::-1]
        answer = self.interpreter.confident(self.interpreter.answer(output, shape), self.min_score)
        result = {"path": path, "width": shape[1], "height": shape[0]} | self.interpreter.describe(answer)
        if self.folder:
            image = decode(source, at_least=_SHARP_ENOUGH, levels=self.metadata.preprocess.levels).image
            stem = Path(path).stem[:_MAX_STEM] if path else "image"
            result["picture"] = self._write(self.interpreter.draw(image, answer, shape), stem, ".jpg")
            if isinstance(self.interpreter, MaskInterpreter):
                result["mask"] = self._write(self.interpreter.as_labelled(answer), stem, "_mask.png")
        return result

    def _write(self, image: Image.Image, stem: str, ending: str) -> str:
        """Under the first name that no file has."""
        assert self.folder
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            while True:
                repeat = self._repeats[stem + ending] = self._repeats.get(stem + ending, 0) + 1
                path = self.folder / (numbered(stem, repeat) + ending)
                with suppress(FileExistsError), path.open("xb") as file:
                    image.save(file, quality=90)
                    return str(path)
        except OSError as error:
            raise InputError(f"Cannot write into {self.folder} ({error.strerror}). Choose another --out.") from None
