"""config.json and model.safetensors, laid out so that timm reads them too."""

import errno
import json
import shutil
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ..errors import InputError
from ..models.factory import timm_arguments, timm_name
from ..models.spec import ModelSpec
from .claim import is_unfinished
from .folder import CONFIG, STUDY, WEIGHTS, partial_folder, reading, replacing, write_json
from .metadata import Metadata

_KEY = "trickbag"
_TIMM_CROP_MODES = {"crop": "center", "squash": "squash", "pad": "border"}


def save_model(folder: Path, model: nn.Module, spec: ModelSpec, metadata: Metadata) -> None:
    network = {name: value for name, value in asdict(spec).items() if value is not None}
    ours = metadata.to_json() | {"form": "trainable", "network": network}
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()}
    # The header repeats our part of the config, so that the file alone can start a run.
    write_tensors(folder / WEIGHTS, tensors, {_KEY: json.dumps(ours | {"checksum": tensor_checksum(tensors)})})
    write_json(folder / CONFIG, _for_timm(model, spec, metadata) | {_KEY: ours})


def write_tensors(path: Path, tensors: dict[str, Tensor], header: dict[str, str]) -> None:
    """safetensors writes under a temporary name of its own, so it gets a folder that a kill leaves recognisable."""
    with replacing(path) as partial, partial_folder(path) as folder:
        try:
            save_file(tensors, folder / path.name, header)
        except SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from error
        partial.touch()
        shutil.copymode(partial, folder / path.name)  # Its files are for their owner alone.
        (folder / path.name).replace(partial)


def _for_timm(model: nn.Module, spec: ModelSpec, metadata: Metadata) -> dict[str, Any]:
    inherited = getattr(model, "pretrained_cfg", {})
    size = metadata.preprocess.size
    return {
        "architecture": spec.architecture,
        "num_classes": len(metadata.classes),
        "label_names": metadata.classes,
        "model_args": timm_arguments(spec.name, size) if timm_name(spec.name) else {},
        "pretrained_cfg": {
            **{key: inherited[key] for key in ("first_conv", "classifier", "fixed_input_size") if key in inherited},
            "num_classes": len(metadata.classes),
            "input_size": [3, *size],
            "interpolation": "bilinear",
            "crop_pct": metadata.preprocess.crop_fraction,
            "crop_mode": _TIMM_CROP_MODES[metadata.preprocess.resize],
            "mean": spec.mean,
            "std": spec.std,
        },
    }


def read_config(folder: Path) -> tuple[ModelSpec, Metadata]:
    if (folder / STUDY).exists():
        raise InputError(f"{folder} is a study, which keeps no model. Train one with --recipe {folder / 'best.toml'}.")
    if is_unfinished(folder):
        raise InputError(f"{folder} is an unfinished run. Finish it with `trickbag resume {folder}`.")
    if not (folder / CONFIG).exists():
        raise InputError(f"{folder} is not a run folder: it has no {CONFIG}. Give one that `trickbag train` finished.")
    with reading(folder / CONFIG):
        return _parse(json.loads((folder / CONFIG).read_text())[_KEY], folder)


def read_weights(path: Path) -> tuple[dict[str, Tensor], tuple[ModelSpec, Metadata] | None]:
    """A safetensors file's tensors and, if trickbag wrote it, what they are."""
    with reading(path), safe_open(path, "pt") as file:
        header = (file.metadata() or {}).get(_KEY)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        ours = json.loads(header) if header else {}
        if "checksum" in ours:
            fault = "its checksum is wrong" * (ours["checksum"] != tensor_checksum(tensors))
        else:  # Other programs and release 0.1.0 write none.
            fault = "some weights are not finite" * (not all(tensor.isfinite().all() for tensor in tensors.values()))
        if fault:
            raise InputError(f"{path} is damaged: {fault}. Restore it from a copy, or train again.")
        return tensors, _parse(ours, path) if ours else None


def tensor_checksum(tensors: dict[str, Tensor], text: str = "") -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, zlib.crc32(name.encode(), total))
    return f"{total:08x}"


def _parse(ours: dict[str, Any], source: Path) -> tuple[ModelSpec, Metadata]:
    metadata = Metadata.from_json(ours, str(source))  # First, as it checks the format's version.
    return ModelSpec(**ours["network"]), metadata
