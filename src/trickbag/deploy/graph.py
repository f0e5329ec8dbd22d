"""A run's network as an ONNX graph."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..models.blueprint import Normalize
from ..runs.run import Run
from .runtime import CARD_KEY, INPUT, OUTPUT, SEEN_KEY

_OPSET = 18


class _WithPreprocessing(nn.Module):
    def __init__(self, run: Run, network: nn.Module) -> None:
        super().__init__()
        self.normalize, self.network, self.temperature = (
            Normalize(run.blueprint),
            network,
            run.card.temperature,
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.normalize(images)) / self.temperature


def to_onnx(run: Run, network: nn.Module) -> onnx.ModelProto:
    """From float (batch, 3, height, width) between 0 and 1 to calibrated logits."""
    example = torch.zeros(2, 3, *run.card.preprocess.size)  # An axis of size 1 would be fixed.
    try:
        with quietly():
            program = torch.onnx.export(
                _WithPreprocessing(run, network).eval(),
                (example,),
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_shapes=({0: "batch"},),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"PyTorch cannot express {run.blueprint.name} in ONNX: {cause}") from error
    assert program is not None
    model = program.model_proto
    _strip_notes(model)
    card = run.card.to_json() | {"form": "fused", "network": run.blueprint.name}
    onnx.helper.set_model_props(model, {CARD_KEY: json.dumps(card), SEEN_KEY: json.dumps(run.seen.to_json())})
    model.doc_string = (
        f"{INPUT}: upright RGB from 0 to 1, resized as the metadata's '{CARD_KEY}' entry says. "
        f"{OUTPUT}: one for each of its classes; their softmax is calibrated."
    )
    return model


def _strip_notes(message: Any) -> None:
    """The exporter attaches stack traces, with local paths, to nodes and values."""
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                _strip_notes(part)


@contextmanager
def quietly() -> Iterator[None]:
    """The exporter and the quantiser warn of their own internals. What they write is checked by running it."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
