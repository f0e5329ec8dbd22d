"""Prediction, the same for a run folder and an exported file. Imports no PyTorch."""

import io
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..console import note, progress
from ..data.dataset import report_unreadable
from ..data.decode import Unreadable
from ..data.preprocess import Source
from ..data.scan import find_images
from ..errors import InputError
from ..recipe.kinds import number
from ..runs.claim import free_names, refuse_writing_into
from ..runs.folder import numbered
from ..runs.metadata import Metadata, SeenImages
from .outputs import Outputs, PredictOptions, outputs_for

_MAX_STEM = 200
CPU_PIXELS_PER_BATCH = 800_000  # Small batches stay in the CPU's cache, and are faster for it.


class Predictor(ABC):
    path: Path
    metadata: Metadata
    pixels_per_batch = CPU_PIXELS_PER_BATCH

    def __fspath__(self) -> str:
        """An opened model serves wherever its path does."""
        return str(self.path)

    @property
    def classes(self) -> list[str]:
        return self.metadata.classes

    @property
    def data_folders(self) -> list[Path]:
        """Where the training data lay, if that is known."""
        return []

    @property
    @abstractmethod
    def seen(self) -> SeenImages | None:
        """Which pictures it was trained and validated on, if that is known."""

    @abstractmethod
    def forward(self, views: np.ndarray) -> np.ndarray:
        """For (N, height, width, 3) bytes: calibrated (N, K) logits, a detector's rows or a segmenter's maps."""

    def prepare_for(self, image_count: int) -> None:  # noqa: B027
        """A chance to do work that only a job of this size repays."""

    def run_batches(self, views: Iterable[np.ndarray], count: int, title: str) -> Iterator[np.ndarray]:
        """Each image's, made a batch at a time."""
        with progress(title) as update:
            done = 0
            for batch in batched(views, self.metadata.preprocess.size, self.pixels_per_batch):
                yield from self.forward(batch)
                done += len(batch)
                update(done / count)

    def logits(self, views: Iterable[np.ndarray], count: int, title: str) -> np.ndarray:
        return np.fromiter(self.run_batches(views, count, title), np.dtype((np.float32, (len(self.classes),))))

    def predict(
        self,
        images: Source | Iterable[Source],
        *,
        out: str | os.PathLike[str] | None = None,
        draw: bool = False,
        min_score: float | str | None = None,
        probabilities: bool = True,
    ) -> list[dict[str, Any]]:
        """One result for each path, PIL image or array, in order.

        A classifier gives {path, label, probability, probabilities}; a detector {path, width, height, boxes}, with
        those of `min_score` or more; a segmenter {path, width, height, shares, mask}. These two write pictures and
        masks into `out`, or with `draw` into a new folder beside the model. `probabilities=False` leaves that key
        out, which saves much memory with many images and classes.

        A folder stands for the images in it, less the unreadable ones, which are named. An unreadable
        image that was asked for by itself is an error, so results always line up with a list of images.
        """
        sources, asked_for, folders = _expand(images)
        outputs = outputs_for(self.metadata)
        if out is not None and not outputs.draws:
            raise InputError(f"--out cannot apply: a {outputs.model_noun} draws no pictures.")
        draws = outputs.draws and (draw or out is not None)
        pictures = _PictureFolder(out, self.path, [*folders, *self.data_folders]) if draws else None
        options = PredictOptions(_min_score(min_score, outputs), probabilities, pictures.save if pictures else None)
        self.prepare_for(len(sources))
        readable: list[Source] = []
        unreadable: list[str] = []

        def views() -> Iterator[np.ndarray]:
            for source, asked, picture in zip(sources, asked_for, self.metadata.preprocess.read(sources), strict=True):
                if not isinstance(picture, Unreadable):
                    readable.append(source)
                    yield picture.pixels
                elif asked:
                    raise picture
                else:
                    unreadable.append(str(picture))

        results = []
        for at, output in enumerate(self.run_batches(views(), len(sources), "Predicting")):
            if not np.isfinite(output).all():
                raise InputError(f"{self.path} is damaged: its output is not finite. Restore it from a copy.")
            path = source if isinstance(source := readable[at], str) else None
            results.append({"path": path} | outputs.predict(output, source, options))
        if unreadable and not results:
            raise InputError(f"None of the {len(unreadable):,} images can be read. {unreadable[0]}")
        report_unreadable(unreadable)
        if pictures:
            note(f"The pictures are in {pictures.folder}.")
        return results


class _PictureFolder:
    def __init__(self, out: str | os.PathLike[str] | None, model: Path, data_folders: list[Path]) -> None:
        """Without `out`, a new folder in the run or beside the file."""
        self._repeats: Counter[str] = Counter()
        if out is None:
            names = free_names((model if model.is_dir() else model.parent) / "predictions", data_folders)
            self.folder = next(path for path in names if not path.exists())
        else:
            self.folder = Path(out).expanduser()
            refuse_writing_into(data_folders, self.folder)

    def save(self, image: Image.Image, source: Source, ending: str) -> str:
        """Under the first name that no file has."""
        stem = Path(source).stem[:_MAX_STEM] if isinstance(source, str) else "image"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            while True:
                self._repeats[stem + ending] += 1
                path = self.folder / (numbered(stem, self._repeats[stem + ending]) + ending)
                with suppress(FileExistsError), path.open("xb") as file:
                    image.save(file, quality=90)
                    return str(path)
        except OSError as error:
            raise InputError(f"Cannot write into {self.folder} ({error.strerror}). Choose another --out.") from None


def _min_score(given: float | str | None, outputs: Outputs) -> float | None:
    if given is not None and outputs.default_min_score is None:
        raise InputError("--min-score cannot apply: it chooses among a detector's boxes.")
    try:
        return outputs.default_min_score if given is None else number("[0, 1]").parse(given)
    except ValueError:
        raise InputError(f"--min-score must be a number from 0 to 1, not {given!r}.") from None


def batched(
    views: Iterable[np.ndarray], size: Sequence[int], pixels: int = CPU_PIXELS_PER_BATCH
) -> Iterator[np.ndarray]:
    remaining = iter(views)
    while batch := list(islice(remaining, max(1, pixels // (size[0] * size[1])))):
        yield np.stack(batch)


def _expand(images: Source | Iterable[Source]) -> tuple[list[Source], list[bool], list[Path]]:
    """Each image, whether it was named itself and not through its folder, and the folders."""
    is_one = isinstance(images, str | bytes | io.IOBase) or not isinstance(images, Iterable)
    is_one = is_one or getattr(images, "ndim", 4) < 4
    sources: list[Source] = []
    asked_for: list[bool] = []
    folders: list[Path] = []
    given: Any = [images] if is_one else images
    for image in given:
        is_path = isinstance(image, str | os.PathLike)
        found = find_images([image]) if is_path else [image]
        sources += found
        is_folder = is_path and Path(image).expanduser().is_dir()
        asked_for += [not is_folder] * len(found)
        folders += [Path(image).expanduser()] if is_folder else []
    return sources, asked_for, folders
