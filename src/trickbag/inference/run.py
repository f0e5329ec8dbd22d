"""A finished run, opened."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..console import note
from ..hardware import find_hardware
from ..models.kernels import fast_kernels, fixed_weights
from ..models.spec import ModelSpec, Normalize
from ..models.structure import batch_norms, measure
from ..recipe import Recipe, read_recipe
from ..reparam import ReparamError
from ..runs.config import read_config, read_weights
from ..runs.folder import METRICS, RECIPE, SPLIT, WEIGHTS, read_json, reading
from ..runs.metadata import Metadata, SeenImages
from ..runs.split_file import read_seen, read_split_file
from ..tasks import task_class
from .predictor import Predictor

_PIXELS_PER_GPU_BATCH = 6_000_000
_MIN_IMAGES_TO_FUSE_FOR = 32
_MULTIPLY_ADDS_PER_SECOND = 7e10  # Of two CPU cores.
_SECONDS_TO_TRACE_A_LAYER = 0.03


class Run(Predictor):
    """`model` is the network in eval mode. It takes normalised images and gives logits before calibration, or boxes."""

    def __init__(self, path: Path, model: nn.Module, spec: ModelSpec, metadata: Metadata) -> None:
        self.path, self.model, self.spec, self.metadata = path, model, spec, metadata
        self._fused: nn.Module | None = None
        if self.device.type != "cpu":
            self.pixels_per_batch = _PIXELS_PER_GPU_BATCH

    @classmethod
    def open(cls, path: Path, device: str = "cpu") -> "Run":
        spec, metadata = read_config(path)
        tensors, _ = read_weights(path / WEIGHTS)
        with torch.random.fork_rng(devices=[]):
            model = task_class(metadata.task).build_model(spec, len(metadata.classes), metadata.preprocess.size)
        with reading(path / WEIGHTS):
            model.load_state_dict(tensors)
        return cls(path, find_hardware(device).place(model).eval(), spec, metadata)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}: {self.spec.name}, {len(self.classes)} classes)"

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe.restore(read_recipe(self.path / RECIPE))

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return read_json(self.path / METRICS)

    @cached_property
    def split(self) -> dict[str, Any]:
        """Where the data lay, and the files of each split."""
        return read_split_file(self.path)

    @cached_property
    def seen(self) -> SeenImages:
        return read_seen(self.path)

    @property
    def data_folders(self) -> list[Path]:
        if not (self.path / SPLIT).exists():
            return []
        root, names = Path(self.split["root"]), chain(*(self.split[name] for name in ("train", "val", "test")))
        return list({(root / name).parent for name in names}) if self.split.get("scattered") else [root]

    def fused(self) -> nn.Module:
        """A copy of the network with its linear stretches merged; the network itself if it cannot be traced."""
        example = torch.zeros(2, 3, *self.metadata.preprocess.size, device=self.device)
        try:
            return task_class(self.metadata.task).fuse(self.model, example)
        except ReparamError as error:
            note(f"The network stays unfused. {error}")
            return self.model

    def prepare_for(self, image_count: int) -> None:
        if self._fused is None and self._fusing_repays(image_count):
            self._fused = find_hardware(str(self.device)).place(self.fused())

    def _fusing_repays(self, image_count: int) -> bool:
        """Tracing takes time by the layer, and saves a share of each image's."""
        norms = len(batch_norms(self.model))
        if not norms or image_count < _MIN_IMAGES_TO_FUSE_FOR:
            return False
        convs = sum(isinstance(module, nn.Conv2d) for module in self.model.modules())
        saved_share = 0.3 if norms > convs or self.spec.reparam != "none" else 0.08
        speed = _MULTIPLY_ADDS_PER_SECOND * (1 if self.device.type == "cpu" else 50)
        seconds = image_count * measure(self.model, self.metadata.preprocess.size).multiply_adds / speed
        return seconds * saved_share > _SECONDS_TO_TRACE_A_LAYER * (norms + convs) + 1

    def for_many_batches(self) -> AbstractContextManager[None]:
        """Within the block `forward` is faster from its second call on, and the weights must not change."""
        return fixed_weights(self._network)

    def run_batches(self, views: Iterable[np.ndarray], count: int, title: str) -> Iterator[np.ndarray]:
        with self.for_many_batches():
            yield from super().run_batches(views, count, title)

    @torch.no_grad()
    def forward(self, views: np.ndarray) -> np.ndarray:
        # Always float32, so that a score does not depend on the hardware's number types.
        pixels = torch.from_numpy(views).to(self.device).permute(0, 3, 1, 2)
        network = self._network.eval()
        with fast_kernels(network), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            logits = network(Normalize(self.spec).to(self.device)(pixels / 255))
        return (logits / self.metadata.temperature).cpu().numpy()

    @property
    def _network(self) -> nn.Module:
        return self._fused or self.model
