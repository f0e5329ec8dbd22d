"""A finished run, opened."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..formats import check_version
from ..models.blueprint import Blueprint, Normalize
from ..recipe import Recipe, read_recipe
from ..training.hardware import find_hardware
from .card import Card, Seen
from .classifier import Classifier
from .config import read_config, read_weights
from .folder import METRICS, RECIPE, SPLIT, WEIGHTS, reading

_PIXELS_A_GPU_BATCH = 6_000_000


class Run(Classifier):
    """`model` is the network in eval mode. It takes normalised images and gives logits before calibration."""

    def __init__(self, path: Path, model: nn.Module, blueprint: Blueprint, card: Card) -> None:
        self.path, self.model, self.blueprint, self.card = path, model, blueprint, card
        if self.device.type != "cpu":
            self.pixels_a_batch = _PIXELS_A_GPU_BATCH

    @classmethod
    def open(cls, path: Path, device: str = "cpu") -> "Run":
        blueprint, card = read_config(path)
        tensors, _ = read_weights(path / WEIGHTS)
        with torch.random.fork_rng(devices=[]):
            model = blueprint.build(len(card.classes), card.preprocess.size)
        with reading(path / WEIGHTS):
            model.load_state_dict(tensors)
        return cls(path, find_hardware(device).place(model).eval(), blueprint, card)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}: {self.blueprint.name}, {len(self.classes)} classes)"

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @cached_property
    def recipe(self) -> Recipe:
        stored = read_recipe(self.path / RECIPE)
        absent: dict[str, Any] = dict.fromkeys(vars(Recipe()))
        return Recipe(**absent | stored)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return _read(self.path / METRICS)

    @cached_property
    def split(self) -> dict[str, Any]:
        """Where the data lay, and the files of each split."""
        return _read(self.path / SPLIT)

    @cached_property
    def seen(self) -> Seen:
        return read_seen(self.path)

    @torch.no_grad()
    def forward(self, views: np.ndarray) -> np.ndarray:
        # Always float32, so that a score does not depend on the hardware's number types.
        images = torch.from_numpy(views).to(self.device).permute(0, 3, 1, 2) / 255
        logits = self.model.eval()(Normalize(self.blueprint).to(self.device)(images))
        return (logits / self.card.temperature).cpu().numpy()


def read_seen(folder: Path) -> Seen:
    with reading(folder / SPLIT):
        return Seen.from_json(_read(folder / SPLIT)["seen"])


def _read(path: Path) -> dict[str, Any]:
    with reading(path):
        content = json.loads(path.read_text())
        check_version(content.pop("format_version"), str(path))
    return content
