"""The weights that a run starts from: a hub's, a run's, a file's, or none."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from ..errors import InputError, some_of
from ..models.head import BACKBONE
from ..models.spec import ModelSpec
from ..models.structure import head_keys
from ..recipe import Choices, read_recipe
from ..recipe.options import PATHS
from ..runs.config import read_config, read_weights
from ..runs.folder import CONFIG, RECIPE, WEIGHTS
from ..runs.metadata import Metadata

_EPOCHS_TO_RECOVER = 10.0


@dataclass(frozen=True)
class Start:
    """Weights on this machine. `spec` and `metadata` are known if trickbag wrote them."""

    path: Path
    tensors: dict[str, Tensor]
    spec: ModelSpec | None
    metadata: Metadata | None

    def epochs_to_recover(self, task: str, classes: list[str]) -> float:
        """How long a run must be to win back what a full learning rate undoes; 0 if the head is not trained yet."""
        if not (self.metadata and self.metadata.task == task and {*classes} <= {*self.metadata.classes}):
            return 0.0
        recipe = (self.path if self.path.is_dir() else self.path.parent) / RECIPE
        return max(_EPOCHS_TO_RECOVER, read_recipe(recipe).get("epochs", 0) if recipe.exists() else 0)

    def load_into(self, model: nn.Module, name: str, classes: list[str]) -> int:
        """Load all but the head, and the head's rows by class name. Returns how many classes kept theirs."""
        state, head = model.state_dict(), head_keys(model)
        body = {key: tensor for key, tensor in self.tensors.items() if key not in head}
        needed = {key for key in state if key not in head and not key.endswith("num_batches_tracked")}
        if self.spec and self.spec.head:  # It has the network only up to its last stage.
            body = {key.removeprefix(BACKBONE): tensor for key, tensor in body.items() if key.startswith(BACKBONE)}
            needed &= body.keys()
        unfit = sorted(needed - body.keys()) or [
            key for key in body if key not in state or state[key].shape != body[key].shape
        ]
        if unfit:
            raise InputError(
                f"{self.path} does not fit {name} at this size ({some_of(unfit, 3)}). Check --model and --size. "
                f"A fused model cannot be trained: start from its run's {WEIGHTS}."
            )
        old_rows = {label: row for row, label in enumerate(self.metadata.classes)} if self.metadata else {}
        kept = [row for row, label in enumerate(classes) if label in old_rows]
        for key in head if kept else []:
            state[key][kept] = self.tensors[key][[old_rows[classes[row]] for row in kept]]
        model.load_state_dict(state | body)
        return len(kept)


def local_start(choices: Choices, option: str = "model") -> Start | None:
    """Open what `option` or --weights points to, and make those paths absolute for the saved recipe."""
    for name in PATHS:
        if str(choices[name]).lower().endswith(".onnx"):
            raise InputError(
                f"{choices[name]} is an exported model, which is fused and cannot be used in training. "
                f"Give the run folder that it came from: its {WEIGHTS} has the trainable weights."
            )
    model = Path(choices[option] or "").expanduser()
    if model.suffix == ".safetensors":
        raise InputError(f"--{option} takes a name or a run folder. Give this file as --weights {model}.")
    # A bare word is a network's name, unless a run lies under it.
    if ((model / CONFIG).is_file() and model.name) or (model.is_dir() and (choices[option] or "") != model.name):
        choices.force("weights", None, f"--{option} is a run folder, which has its own weights", overridden_by=option)
        choices.values[option] = str(model.resolve())
        described = read_config(model)
        return Start(model.resolve(), read_weights(model / WEIGHTS)[0], *described)
    if not choices["weights"]:
        return None
    path = Path(choices["weights"]).expanduser()
    if path.suffix.lower() != ".safetensors" or not path.is_file():
        raise InputError(f"--weights needs an existing .safetensors file, and {path} is not one. Pickles are not read.")
    choices.values["weights"] = str(path.resolve())
    tensors, header = read_weights(path)
    if header is None and option not in choices.given:
        raise InputError(f"{path} does not say which network it belongs to. Name it with --{option}.")
    return Start(path.resolve(), tensors, *header or (None, None))
