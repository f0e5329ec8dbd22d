"""An exported file, opened with ONNX Runtime. Imports no PyTorch."""

import json
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from ..errors import InputError
from ..runs.folder import SPLIT, WEIGHTS, reading, weights_digest
from ..runs.locations import recall
from ..runs.metadata import Metadata, SeenImages
from ..runs.split_file import read_seen
from ..tasks import outputs_class
from .predictor import Predictor

INPUT = "images"
METADATA_KEY, RUN_KEY, CHECKSUM_KEY = "trickbag", "trickbag.run", "trickbag.checksum"
_SEEN_KEY = "trickbag.seen"  # In the files of release 0.1.0.
_NO_CHECKSUM = "----------:--------"
_ERRORS_ONLY = 3


class OnnxModel(Predictor):
    def __init__(self, path: Path, device: str = "auto", content: bytes = b"") -> None:
        """With `content`, the file need not exist yet."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ERRORS_ONLY
        # Spinning between batches would take the cores from the threads that decode the next one.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with reading(path):
            content = content or path.read_bytes()
            self.session = onnxruntime.InferenceSession(content, options, _providers(device))
        self.path, self._metadata = path, self.session.get_modelmeta().custom_metadata_map
        if METADATA_KEY not in self._metadata:
            raise InputError(f"{path} has no class names or preprocessing. Write it with `trickbag export`.")
        # A tool that edits the graph changes its length, and damage does not.
        stored = self._metadata.get(CHECKSUM_KEY, "")
        is_unedited = stored.startswith(f"{len(content):010}:")
        if is_unedited and stored != _checksum(content.replace(stored.encode(), _NO_CHECKSUM.encode())):
            raise InputError(f"{path} is damaged: its checksum is wrong. Copy or export it again.")
        with reading(path):
            self.metadata = Metadata.from_json(json.loads(self._metadata[METADATA_KEY]), str(path))

    def __repr__(self) -> str:
        return f"OnnxModel({str(self.path)!r}: {len(self.classes)} classes)"

    @cached_property
    def seen(self) -> SeenImages | None:
        """The file gives no picture away. Its run knows them, if that lies around it or is remembered here."""
        if _SEEN_KEY in self._metadata:
            with reading(self.path):
                return SeenImages.from_json(json.loads(self._metadata[_SEEN_KEY]))
        run = self._metadata.get(RUN_KEY, "")
        for folder in filter(None, (self.path.parent, recall(run))):
            if (folder / WEIGHTS).is_file() and (folder / SPLIT).is_file() and weights_digest(folder).hex() == run:
                return read_seen(folder)
        return None

    def forward(self, views: np.ndarray) -> np.ndarray:
        batches = [views] if outputs_class(self.metadata.task).onnx_takes_batches else views[:, None]
        return np.concatenate([self.session.run(None, feed(batch))[0] for batch in batches])


def with_checksum(model: Any) -> bytes:
    """The bytes of an ONNX ModelProto, with their length and CRC-32 in its metadata."""
    entries = {entry.key: entry for entry in model.metadata_props}
    (entries.get(CHECKSUM_KEY) or model.metadata_props.add(key=CHECKSUM_KEY)).value = _NO_CHECKSUM
    content = model.SerializeToString()
    return content.replace(_NO_CHECKSUM.encode(), _checksum(content).encode())


def _checksum(content: bytes) -> str:
    return f"{len(content):010}:{zlib.crc32(content):08x}"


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
