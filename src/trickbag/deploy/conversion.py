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
from ..inference.onnx import INPUT, METADATA_KEY, RUN_KEY
from ..inference.run import Run
from ..models.spec import Normalize
from ..runs.folder import weights_digest
from ..tasks import outputs_class, task_class

_OPSET = 18


class _WithPreprocessing(nn.Module):
    def __init__(self, run: Run, network: nn.Module) -> None:
        super().__init__()
        self.normalize, self.network, self.temperature = Normalize(run.spec), network, run.metadata.temperature

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.normalize(images)) / self.temperature


def refuse_too_large(run: Run) -> None:
    size = sum(tensor.nbytes for tensor in run.model.parameters())
    if size > onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError(
            f"{run.spec.name} has {size / 1e9:.1f} GB of weights, and one ONNX file holds 2 GB. "
            "Train a smaller network, with this run as its --teacher."
        )


def to_onnx(run: Run) -> onnx.ModelProto:
    """From float (batch, 3, height, width) between 0 and 1 to what `Run.forward` gives."""
    outputs, size = outputs_class(run.metadata.task), run.metadata.preprocess.size
    network, (output, meaning) = task_class(run.metadata.task).for_onnx(run.fused(), size), outputs.onnx_output
    example = torch.zeros(2 if outputs.onnx_takes_batches else 1, 3, *size)  # An axis of size 1 is fixed.
    try:
        with quietly():
            program = torch.onnx.export(
                _WithPreprocessing(run, network).eval(),
                (example,),
                input_names=[INPUT],
                output_names=[output],
                dynamic_shapes=({0: "batch"},) if outputs.onnx_takes_batches else None,
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"PyTorch cannot express {run.spec.name} in ONNX: {cause}") from error
    assert program is not None
    model = program.model_proto
    _strip_notes(model)
    metadata = run.metadata.to_json() | {"form": "fused", "network": run.spec.name}
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(metadata), RUN_KEY: weights_digest(run.path).hex()})
    model.doc_string = (
        f"{INPUT}: upright RGB from 0 to 1, resized as the metadata's '{METADATA_KEY}' entry says. {output}: {meaning}."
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
