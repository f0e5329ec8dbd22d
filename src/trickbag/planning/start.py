"""The weights that a run starts from: a hub's, a run's, a file's, or none."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from ..errors import InputError, some_of
from ..models import traits
from ..models.spec import BACKBONE, ModelSpec
from ..models.structure import head_keys
from ..recipe import Draft, Recipe, read_recipe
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

    def epochs_to_recover(self, recipe: Recipe, classes: list[str]) -> float:
        """How long a run must be to win back what a full learning rate undoes; 0 if the head is not trained yet."""
        has_head = self.metadata and self.metadata.task == recipe.task and not recipe.backbone
        if not (has_head and self.metadata and {*classes} <= {*self.metadata.classes}):
            return 0.0
        file = self.folder / RECIPE
        return max(_EPOCHS_TO_RECOVER, read_recipe(file).get("epochs", 0) if file.exists() else 0)

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    def load_into(self, model: nn.Module, name: str, classes: list[str]) -> int:
        """Load all but the head, and the head's rows by class name. Returns how many classes kept theirs."""
        state, head = model.state_dict(), head_keys(model)
        body = {key: tensor for key, tensor in self.tensors.items() if key not in head}
        needed = {key for key in state if key not in head and not key.endswith("num_batches_tracked")}
        if self.spec and self.spec.head:  # It has the network only up to its last stage.
            body = {key.removeprefix(BACKBONE): tensor for key, tensor in body.items() if key.startswith(BACKBONE)}
            needed &= body.keys()
        misshapen = [key for key in body if key not in state or state[key].shape != body[key].shape]
        if unfit := sorted(needed - body.keys()) or misshapen:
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


def open_start(network: str | None, weights: str | None) -> Start | None:
    """The run folder that stands in place of a network's name, or else the file of weights."""
    folder = Path(network or "").expanduser()
    # A bare word is a network's name, unless a run lies under it.
    if ((folder / CONFIG).is_file() and folder.name) or (folder.is_dir() and (network or "") != folder.name):
        described = read_config(folder)
        return Start(folder.resolve(), read_weights(folder / WEIGHTS)[0], *described)
    if not weights:
        return None
    path = Path(weights).expanduser()
    if path.suffix.lower() != ".safetensors" or not path.is_file():
        raise InputError(f"--weights needs an existing .safetensors file, and {path} is not one. Pickles are not read.")
    tensors, header = read_weights(path)
    return Start(path.resolve(), tensors, *header or (None, None))


def find_start(draft: Draft, option: str = "model") -> Start | None:
    """Open what `option` or --weights points to, and make those paths absolute for the saved recipe."""
    for name in PATHS:
        if str(getattr(draft, name)).lower().endswith(".onnx"):
            raise InputError(
                f"{getattr(draft, name)} is an exported model, which is fused and cannot be used in training. "
                f"Give the run folder that it came from: its {WEIGHTS} has the trainable weights."
            )
    model = Path(getattr(draft, option) or "").expanduser()
    if model.suffix == ".safetensors":
        raise InputError(f"--{option} takes a name or a run folder. Give this file as --weights {model}.")
    start = open_start(getattr(draft, option), draft.weights)
    if start and start.path.is_dir():
        draft.force("weights", None, f"--{option} is a run folder, which has its own weights", overridden_by=option)
    elif start and start.spec is None and option not in draft.given:
        raise InputError(f"{start.path} does not say which network it belongs to. Name it with --{option}.")
    if start:
        draft.values[option if start.path.is_dir() else "weights"] = str(start.path)
    return start


def settle_start(draft: Draft, start: Start | None, name: str | None, option: str = "model") -> None:
    """Whether the network that `option` names is pretrained, and what follows from that."""
    if start:
        source = option if start.path.is_dir() else "weights"
        draft.force("pretrained", True, f"the run starts from {start.path}", overridden_by=source)
    architecture = (getattr(draft, option) or "").partition(".")[0]
    if name and start and start.path.is_file() and architecture != name.partition(".")[0]:
        draft.force(option, name, f"{start.path} holds a {name}")
    if name and draft.pretrained and not traits(name).pretrained and not start:
        draft.force("pretrained", False, f"{name} has no pretrained weights", overridden_by="model")
        draft.notes.append(f"{name} has no pretrained weights, so it is trained from scratch.")

    if draft.pretrained:
        for option, plain in (("zero_gamma", False), ("init", "default"), ("whiten", False)):
            draft.force(option, plain, "it would erase the pretrained weights", overridden_by="pretrained")
    else:
        for option, untrained in (("freeze", 0), ("fit_head", False)):
            draft.force(option, untrained, "the network is not pretrained", overridden_by="pretrained")
