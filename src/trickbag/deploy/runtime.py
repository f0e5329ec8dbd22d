"""An exported file, opened with ONNX Runtime. Imports no PyTorch."""

import json
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime

from ..errors import InputError
from ..runs.card import Card, Seen
from ..runs.folder import reading
from ..runs.predictor import Predictor

INPUT = "images"
CARD_KEY, SEEN_KEY = "trickbag", "trickbag.seen"
_ERRORS_ONLY = 3


class OnnxModel(Predictor):
    def __init__(self, path: Path, device: str = "auto") -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ERRORS_ONLY
        # Spinning between batches would take the cores from the threads that decode the next one.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with reading(path):
            self.session = onnxruntime.InferenceSession(path, options, _providers(device))
        self.path, self._metadata = path, self.session.get_modelmeta().custom_metadata_map
        if CARD_KEY not in self._metadata:
            raise InputError(f"{path} has no class names or preprocessing. Write it with `trickbag export`.")
        with reading(path):
            self.card = Card.from_json(json.loads(self._metadata[CARD_KEY]), str(path))

    def __repr__(self) -> str:
        return f"OnnxModel({str(self.path)!r}: {len(self.classes)} classes)"

    @cached_property
    def seen(self) -> Seen:
        with reading(self.path):
            return Seen.from_json(json.loads(self._metadata[SEEN_KEY]))

    def forward(self, views: np.ndarray) -> np.ndarray:
        batches = views[:, None] if self.card.task == "detect" else [views]  # A detector's file takes one image.
        return np.concatenate([self.session.run(None, feed(batch))[0] for batch in batches])


def feed(views: np.ndarray) -> dict[str, np.ndarray]:
    """The graph's input for (N, height, width, 3) bytes."""
    return {INPUT: np.ascontiguousarray(views.transpose(0, 3, 1, 2)) / np.float32(255)}


def _providers(device: str) -> list[str | tuple[str, dict[str, str]]]:
    kind, _, number = device.partition(":")
    if kind in ("auto", "cpu"):
        return ["CPUExecutionProvider"]
    provider = {"cuda": "CUDAExecutionProvider", "mps": "CoreMLExecutionProvider"}[kind]
    if provider not in onnxruntime.get_available_providers():
        raise InputError(f"This build of ONNX Runtime cannot use {device}. Use --device cpu.")
    return [(provider, {"device_id": number} if number else {}), "CPUExecutionProvider"]
