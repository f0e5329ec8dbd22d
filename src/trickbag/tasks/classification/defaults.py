"""A classifier's defaults: rules that fit the network, the size and the length of a run to its data."""

import math
from pathlib import Path
from statistics import fmean

import torch
from torch import nn

from ... import tricks
from ...errors import InputError
from ...hardware import Hardware
from ...models import create_model, traits
from ...models.multi_depth import MultiDepth
from ...models.packed import has_int8
from ...models.sprint import WIDTHS
from ...models.structure import Cost, batch_norms, first_convs, heads, probe_image, stages
from ...planning.budget import Budget
from ...planning.constraints import check_size, refuse_options, settle_dependent_options
from ...planning.network import settle_network
from ...planning.plan import NetworkChoice
from ...planning.start import Start, find_start, settle_start
from ...planning.survey import Survey
from ...recipe import Draft
from ...recipe.options import spell
from ...recipe.request import DATA
from ...tricks.muon import orthogonalizing_work
from ...tricks.schedules import progressive_costs
from .teacher import teacher_columns

PRETRAINED = "convnext_tiny.in12k_ft_in1k"
SMALL_PRETRAINED = "mobilenetv3_small_100.lamb_in1k"
_PASSES_OF_FITTING_A_HEAD = 1.3
_PASSES_OF_A_SHORT_RUN = 2000  # Of single images. With fewer, the small network learns what the large one never sees.
_SIDES = (224, 192, 160, 128, 96)
_MIN_LARGEST_SIDE = 160
_TOLERATED_IMBALANCE = 3
_PASSES_OF_A_SHORT_FINE_TUNING = 3
EPOCHS_THAT_REPAY_AUGMENTATION = 8
_EPOCHS_OF_A_WHOLE_FINE_TUNING = 12
_MIN_SAMPLES_TO_UNFREEZE, _MIN_SAMPLES_TO_UNFREEZE_ALL = 600, 6000  # Images times epochs.


MAX_FINE_TUNING_EPOCHS, MAX_SCRATCH_EPOCHS = 30.0, 200.0  # More would not help.
# Images times epochs. A narrow network that sees so many beats a wide one that does not.
_SAMPLES_FROM_SCRATCH = 50_000
_EPOCHS_THAT_OVERFIT, _FEW_STEPS = 15, 3000
_WORK_THAT_REPAYS_COMPILING = 2e16
CHANGE_PIXELS = ("crop", "color_jitter", "pca_noise", "trivial_augment", "random_erasing", "mixup", "cutmix")


def classification_rules(draft: Draft, budget: Budget, hardware: Hardware) -> NetworkChoice:
    data, unused = budget.data, (None, "it is for detection and segmentation")
    refuse_options(draft, dict.fromkeys(("backbone", "head_width", "head_lr", "output_stride"), unused))
    start = find_start(draft)
    if start and start.metadata and start.spec and start.spec.head:
        raise InputError(f"{start.path} was trained to {start.metadata.task}. Start from a classifier.")
    name = _settle_model_and_size(draft, start, budget)
    (model, kept_rows, _), spec = settle_network(draft, name, start, data.classes)
    cost = check_size(model, name, draft.size, budget.cost)
    if start and start.metadata:
        draft.notes.append(f"Kept the head's rows of {kept_rows} of {len(data.classes)} classes from {start.path}.")
    if draft.freeze >= len(cost.before_stage):
        draft.force("freeze", 0, f"{name} has {len(cost.before_stage) - 1} stages to freeze")
    if not first_convs(model):
        draft.force("whiten", False, f"{name} does not start with a convolution", overridden_by="model")
    if len(heads(model)) != 1 or "bias" not in heads(model)[0].state_dict():
        draft.force("fit_head", False, f"the head of {name} is not one linear layer", overridden_by="model")

    if draft.pretrained:
        suggest_fine_tuning(draft, budget, cost, fragile=not start and bool(batch_norms(model)))
        # Batch norm's features shift as soon as it trains, and a head fitted to the old ones then misleads.
        features_hold = not batch_norms(model) or draft.freeze == len(stages(model)) > 0
        draft.suggest(fit_head=not kept_rows and bool(draft.depth or (features_hold and draft.epochs >= 1)))
    else:
        suggest_scratch(draft, budget, model, cost)
    suggest_common(draft, data)
    if draft.start_size < 1:
        check_start_size(draft, model, name)
    settle_dependent_options(draft)
    if draft.teacher:
        teacher_columns(Path(draft.teacher), data.classes)  # A wrong teacher is refused before any image is decoded.
    settle_compilation(draft, budget, cost)
    settle_feature_cache(draft, model, cost, data, hardware)
    if draft.flip if draft.cache_features else not draft.fit_head:
        draft.force("cached_images", None, "it is for --fit-head, or a cache without flips", overridden_by=DATA)
    if not (draft.cache_features or draft.fit_head) or hardware.is_gpu or not has_int8():
        draft.force("int8_features", False, "it is for frozen features on an x86 CPU", overridden_by=DATA)
    return NetworkChoice(model, spec, cost, start)


def _settle_model_and_size(draft: Draft, start: Start | None, budget: Budget) -> str:
    """Returns the network's name, which for a run folder is not the value of --model."""
    if start and start.spec and start.metadata:
        name: str | None = start.spec.name
        inherited = start.metadata.preprocess
        draft.suggest(size=inherited.size)
        if not draft.given.keys() & {"crop", "crop_fraction"}:
            draft.suggest(resize=inherited.resize)
    else:
        name = draft.model or (pretrained_model(draft, budget) if draft.pretrained else None)
    settle_start(draft, start, name)
    if name and "size" in draft.preset.keys() - draft.given.keys() and has_own_size(name):
        draft.force("size", traits(name).size, f"{name} is made for another size")
    suggest_size(draft, name, budget)
    suggest_start_size(draft, name)
    name = name or scratch_model(draft, budget)
    draft.suggest(model=name, whiten=name.startswith("sprint"))
    return name


def has_own_size(name: str) -> bool:
    return traits(name).sized or name.startswith(("shake", "inception"))


def pretrained_model(draft: Draft, budget: Budget) -> str:
    """The accurate one, unless --time does not surely cover fitting a head to it, and some steps."""
    if not draft.time:
        return PRETRAINED
    height, width = draft.values.get("size") or shaped(_sides(budget)[-1], budget.data)
    work = _work_a_pixel(PRETRAINED, budget) * height * width
    images = max(budget.data.images * _PASSES_OF_FITTING_A_HEAD, _PASSES_OF_A_SHORT_RUN)
    return PRETRAINED if budget.surely_covers(images, work) else SMALL_PRETRAINED


def _sides(budget: Budget) -> list[int]:
    """The sizes worth fine-tuning at. Pretrained filters need some room, so small images are enlarged."""
    largest = max(_MIN_LARGEST_SIDE, budget.data.side * (4 if budget.gpu else 2))
    return [side for side in _SIDES if side <= largest] + [64] * (budget.data.side < 48)


def suggest_size(draft: Draft, name: str | None, budget: Budget) -> None:
    if "size" in draft:
        return
    data = budget.data
    if name and has_own_size(name):
        draft.suggest(size=traits(name).size)
    elif name is None or not draft.pretrained:
        draft.suggest(size=shaped(min(max(data.side, 48 if budget.gpu else 16), 160 if budget.gpu else 96), data))
    else:
        sides = _sides(budget)
        work_a_pixel = _work_a_pixel(name, budget)
        works = {side: work_a_pixel * side**2 for side in sides}
        passes = data.images * _PASSES_OF_A_SHORT_FINE_TUNING
        affordable = [side for side, work in works.items() if work * passes <= budget.for_fine_tuning(work)]
        draft.suggest(size=shaped(affordable[0] if affordable else sides[-1], data))


def scratch_model(draft: Draft, budget: Budget) -> str:
    """The widest Sprint network that the budget lets train for long enough."""
    size = draft.size
    pixels = size[0] * size[1] * (4 if min(size) < 64 else 1)  # With the small stem, as if twice as large.
    names = [f"sprint{width}" for width in WIDTHS[1:]]
    enough = max(40 if budget.gpu else 10, min(60, _SAMPLES_FROM_SCRATCH / budget.data.images))
    affordable = [
        name for name in names if _scratch_epochs(draft, budget, _work_a_pixel(name, budget) * pixels) >= enough
    ]
    return affordable[-1] if affordable else names[0]


def suggest_scratch(draft: Draft, budget: Budget, model: nn.Module, cost: Cost) -> None:
    epochs = _scratch_epochs(draft, budget, cost.multiply_adds)
    draft.suggest(epochs=epochs if draft.time else float(max(5, min(100, round(epochs)))))
    _suggest_augmentation(draft, budget.data, True, crop_area=0.6 if draft.epochs < 30 else 0.35)
    # Muon learns most from a step, but on wide layers it takes longer than the step itself.
    muon = sum(orthogonalizing_work(weight) for weight in model.parameters() if weight.ndim > 1)
    muon_in_images = muon / (3 * cost.multiply_adds)
    draft.suggest(batch_size=_batch_size(budget.data, 256 if budget.gpu else 64 if muon_in_images < 32 else 128))
    draft.suggest(optimizer="muon" if muon_in_images < max(64, draft.batch_size) else "adamw", ema=True)
    if draft.optimizer == "muon":
        draft.suggest(momentum=0.8)
    if draft.epochs >= _EPOCHS_THAT_OVERFIT and min(draft.size) >= 64:
        # It works image by image, which would hold up a GPU. The auxiliary head keeps it from spoiling a label.
        draft.suggest(trivial_augment=draft.aux_head and draft.crop and not budget.gpu)
        if draft.optimizer == "muon" and draft.epochs * budget.data.images / draft.batch_size < _FEW_STEPS:
            draft.suggest(weight_decay=0.2)  # It adds up over the steps, so few of them need more.


def suggest_start_size(draft: Draft, name: str | None) -> None:
    """Early training from scratch learns nothing that needs the full size."""
    if not draft.pretrained and min(draft.size) >= 96 and not (name and has_own_size(name)):
        draft.suggest(start_size=0.5)


def suggest_fine_tuning(draft: Draft, budget: Budget, cost: Cost, fragile: bool = False) -> None:
    """A `fragile` network has general features, and batch norms that a few steps disturb more than they teach."""
    passes = budget.for_fine_tuning(cost.multiply_adds) / (cost.multiply_adds * budget.data.images)

    def affordable_epochs(frozen: int, cached: bool) -> float:
        trained = cost.trained_share(frozen)
        if cached and passes > 1 + 2 * trained:
            return (passes - 1) / max(3 * trained, 0.01)
        return passes / (1 + 2 * trained)

    # Where the whole is too slow or too fragile, train the last half or less: the first stages know general things.
    wanted = draft.values.get("epochs", _EPOCHS_OF_A_WHOLE_FINE_TUNING)
    depths = [count for count, depth in enumerate(cost.depth_of_stage) if depth >= 0.44]
    shown = wanted * budget.data.images if fragile else math.inf
    if depths and draft.reparam == "none":
        # A head fitted to frozen features is good without a single step.
        if shown < _MIN_SAMPLES_TO_UNFREEZE and not draft.stochastic_depth:
            draft.suggest(freeze=depths[-1])
        elif shown < _MIN_SAMPLES_TO_UNFREEZE_ALL or affordable_epochs(0, False) < wanted < 20:
            too_slow = [count for count in depths[:-1] if draft.time and affordable_epochs(count, True) < 1]
            draft.suggest(freeze=depths[len(too_slow)])

    frozen = draft.freeze
    epochs = affordable_epochs(frozen, False)
    if epochs < EPOCHS_THAT_REPAY_AUGMENTATION:
        epochs = min(affordable_epochs(frozen, True), EPOCHS_THAT_REPAY_AUGMENTATION - 1)
        usual = max(2, min(4, int(epochs)))
    else:
        usual = min(_EPOCHS_OF_A_WHOLE_FINE_TUNING, int(epochs))
    draft.suggest(epochs=min(epochs, MAX_FINE_TUNING_EPOCHS) if draft.time else float(usual))

    augments = draft.epochs >= EPOCHS_THAT_REPAY_AUGMENTATION or not frozen
    _suggest_augmentation(draft, budget.data, augments, crop_area=0.5)
    draft.suggest(optimizer="adamw", batch_size=_batch_size(budget.data, 64 if budget.gpu else 32))


def suggest_common(draft: Draft, data: Survey) -> None:
    draft.suggest(weight_decay=0.05, warmup_epochs=round(draft.epochs / 10, 3), label_smoothing=0.1)
    if data.imbalance > _TOLERATED_IMBALANCE:
        # Just enough that no class is drawn more than three times as often as another.
        draft.suggest(balance=round(1 - math.log(_TOLERATED_IMBALANCE, data.imbalance), 2))


def _scratch_epochs(draft: Draft, budget: Budget, image_work: float) -> float:
    step_share = fmean(progressive_costs(draft.size, draft.start_size))
    epochs = budget.for_scratch(draft.size, image_work) / (3 * image_work * step_share * budget.data.images)
    return min(epochs, MAX_SCRATCH_EPOCHS)


def _work_a_pixel(name: str, budget: Budget) -> float:
    height, width = traits(name).size
    return budget.cost(create_model(name), (height, width)).multiply_adds / (height * width)


def shaped(side: int, data: Survey, multiple: int = 8) -> tuple[int, int]:
    """A square, unless the images are far from square: then their shape, at the square's area."""
    stretch = data.stretch
    if 1 / 2 < stretch**2 < 2:
        return side, side
    height, width = (max(16, multiple, round(each / multiple) * multiple) for each in (side / stretch, side * stretch))
    return height, width


def _batch_size(data: Survey, most: int) -> int:
    """Smaller on little data, so that an epoch still has several steps."""
    return max(8, min(most, 2 ** int(math.log2(max(1, data.images / 8)))))


def _suggest_augmentation(draft: Draft, data: Survey, augments: bool, crop_area: float) -> None:
    given = draft.given
    asked = {"flip": given.get("alternate_flips", False), "crop": "crop_area" in given or "shift" in given}
    # Whoever asks for flips or crops knows that they keep the labels. The planner cannot know.
    unasked = [name for name in asked if name not in draft and not asked[name]]
    draft.suggest(**{name: augments or is_asked for name, is_asked in asked.items()})
    draft.suggest(aux_head=any(getattr(draft, name) for name in unasked))
    if draft.flip:
        draft.suggest(alternate_flips=True)
    if draft.crop and data.is_small and "crop_area" not in given:
        draft.suggest(crop_area=1.0, shift=0.0625)
    elif draft.crop:
        draft.suggest(crop_area=crop_area)
    # A head that learns from parts of each image must be shown a part in prediction too.
    takes_parts = draft.crop and (draft.crop_area or 1) < 1 and not draft.aux_head
    draft.suggest(resize="crop" if takes_parts or "crop_fraction" in given else "squash")
    if draft.resize == "crop":
        draft.suggest(crop_fraction=0.95 if takes_parts else 1.0)


def settle_compilation(draft: Draft, budget: Budget, cost: Cost) -> None:
    if draft.dropout:
        draft.force("compile", False, "dropout's own random stream cannot be compiled", overridden_by="dropout")
    # Compiling takes about a minute for each size. On a CPU it gains nothing, and under --time it is not planned for.
    is_long = draft.epochs * budget.data.images * cost.multiply_adds > _WORK_THAT_REPAYS_COMPILING
    draft.suggest(compile=is_long and draft.device.startswith("cuda") and not draft.time)


def settle_feature_cache(draft: Draft, model: nn.Module, cost: Cost, data: Survey, hardware: Hardware) -> None:
    if not draft.values.get("cache_features", True):
        return
    varying = [name for name in (*CHANGE_PIXELS, "teacher") if getattr(draft, name)]
    varying += ["start_size"] * (draft.start_size < 1)
    if not draft.freeze:
        draft.force("cache_features", False, "no stage is frozen", overridden_by=DATA)
    elif varying:
        because = f"{spell(varying[0], getattr(draft, varying[0]))} needs the images in every step"
        draft.force("cache_features", False, because, overridden_by=varying[0])
    elif not draft.depth and not _splits_exactly(model, stages(model)[draft.freeze - 1], draft.size):
        draft.force("cache_features", False, "the network cannot be cut there", overridden_by="model")
    else:
        sides = 2 if draft.flip else 1
        value_bytes = 4 if draft.precision == "float32" else 2
        values = cost.stage_outputs[draft.freeze]
        if isinstance(model, MultiDepth):
            values = sum(map(sum, model.sizes[: draft.freeze])) + values * (draft.freeze < len(model.sizes))
        needed = sides * (draft.cached_images or data.images) * values * value_bytes
        repays = draft.epochs + draft.fit_head > sides
        draft.suggest(cache_features=repays and needed <= hardware.activation_memory / 2)


@torch.no_grad()
def _splits_exactly(model: nn.Module, last: str, size: tuple[int, int]) -> bool:
    front, back = tricks.split_after(model.eval(), last)
    probe = probe_image(size)
    try:
        return torch.allclose(back(front(probe).clone()), model(probe), rtol=1e-4, atol=1e-6)
    except Exception:  # Whatever the network's own code makes of an input that it did not expect.
        return False


def check_start_size(draft: Draft, model: nn.Module, name: str) -> None:
    sizes = {tricks.progressive_size(done / 10, draft.size, draft.start_size) for done in range(10)}
    try:
        for size in sizes:
            check_size(model, name, size)
    except InputError:
        draft.force("start_size", 1.0, f"{name} cannot take the smaller sizes", overridden_by="model")
