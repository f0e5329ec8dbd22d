"""Every network by its name: timm's, with its weights from the Hugging Face Hub, and ours."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm
import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from safetensors.torch import load_file
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from ..errors import InputError, did_you_mean
from . import dinov2, repmlp, shake, sprint, variants


@dataclass(frozen=True)
class Traits:
    """What a name says about a network before it is built."""

    size: tuple[int, int] = (224, 224)
    sized: bool = False  # It is built for one input size.
    pretrained: bool = False
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    published_as: str | None = None  # timm's name for the weights of a network of ours.


_WEIGHTS = "model.safetensors"
_CIFAR = (32, 32)
_ALIASES = {f"resnet{depth}b": f"resnet{depth}" for depth in variants.DEPTHS}
_OURS: dict[str, tuple[Callable[..., nn.Module], Traits]] = {
    **{f"resnet{depth}a": (partial(variants.resnet_a, depth), Traits()) for depth in variants.DEPTHS},
    **{
        f"resnet{depth}c": (partial(variants.resnet_c, depth), Traits())
        for depth in variants.DEPTHS
        if not timm.is_model(f"resnet{depth}c")
    },
    **{
        f"dinov2_{size}": (
            partial(dinov2.Dinov2, width),
            Traits(pretrained=True, published_as=f"vit_{size}_patch14_dinov2.lvd142m"),
        )
        for size, width in dinov2.WIDTHS.items()
    },
    **{f"sprint{width}": (partial(sprint.Sprint, width), Traits()) for width in sprint.WIDTHS},
    **{f"shake26_2x{width}d": (partial(shake.ShakeResNet, width), Traits(_CIFAR)) for width in shake.WIDTHS},
    **{f"repvgg_{size}g2": (partial(variants.repvgg_g2, size), Traits()) for size in variants.SIZES},
    "repmlp_res50": (repmlp.repmlp_res50, Traits(sized=True)),
    "repmlp_res50_light": (repmlp.repmlp_res50_light, Traits(sized=True)),
    "repmlp_cifar": (repmlp.repmlp_cifar, Traits(_CIFAR, sized=True)),
}


def timm_name(name: str) -> str | None:
    """The name under which timm builds this very network, if it does."""
    architecture, dot, tag = name.partition(".")
    return None if name in _OURS else _ALIASES.get(architecture, architecture) + dot + tag


def traits(name: str) -> Traits:
    known = timm_name(name)
    if known is None:
        return _OURS[name][1]
    architecture = known.partition(".")[0]
    if not timm.is_model(architecture):
        hint = did_you_mean(name.partition(".")[0], [*timm.list_models(), *_OURS, *_ALIASES])
        raise InputError(f"{name} is neither a network's name nor a run folder.{hint}")
    try:
        config = timm.get_pretrained_cfg(known)
    except RuntimeError:
        tagged = timm.list_models(f"{architecture}.*", include_tags=True)
        raise InputError(f"{architecture} has no weights named {name}.{did_you_mean(name, tagged)}") from None
    if config is None:
        return Traits()
    return Traits(tuple(config.input_size[1:]), config.fixed_input_size, config.has_weights, config.mean, config.std)


def timm_arguments(name: str, size: tuple[int, int]) -> dict[str, Any]:
    known = traits(name)
    return {"img_size": tuple(size)} if known.sized and tuple(size) != known.size else {}


def create_model(
    name: str,
    num_classes: int = 1000,
    *,
    pretrained: bool = False,
    size: int | tuple[int, int] | None = None,
    **arguments: Any,
) -> nn.Module:
    """An untrained network, unless `pretrained`. `size` matters to those that are built for one input size.

    Further arguments go to the network's constructor.
    """
    known = traits(name)
    size = (size, size) if isinstance(size, int) else size or known.size
    if pretrained and not known.pretrained:
        raise InputError(f"{name} has no pretrained weights. Train it from scratch with --no-pretrained.")
    if name in _OURS:
        build = partial(_OURS[name][0], num_classes=num_classes, **({"size": size} if known.sized else {}), **arguments)
        return _with_published_weights(build, known.published_as) if pretrained and known.published_as else build()
    arguments = timm_arguments(name, size) | arguments
    name = timm_name(name) or name
    if not pretrained:
        return timm.create_model(name, num_classes=num_classes, **arguments)
    with downloading(name) as loading:
        return timm.create_model(name, num_classes=num_classes, **loading, **arguments)


def _with_published_weights(build: Callable[[], Any], published_as: str) -> nn.Module:
    with downloading(published_as):
        repository = timm.get_pretrained_cfg(published_as).hf_hub_id
        file = _downloaded(repository) or hf_hub_download(repository, _WEIGHTS)
    with torch.device("meta"):  # Drawing weights would take longer than reading them.
        model = build()
    model.load_published(load_file(file))
    return model


def _downloaded(repository: str) -> str | None:
    file = try_to_load_from_cache(repository, _WEIGHTS)
    return file if isinstance(file, str) else None


@contextmanager
def downloading(name: str) -> Iterator[dict[str, Any]]:
    """Yield the arguments that make timm load a network's weights. Cached weights need no connection."""
    config = timm.get_pretrained_cfg(name)
    repository = None if config.hf_hub_filename else config.hf_hub_id
    if repository and (file := _downloaded(repository)):
        yield {"pretrained": True, "pretrained_cfg_overlay": {"file": file, "custom_load": False}}
        return
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)  # It logs each retry, and the lack of a token.
    try:
        if repository:  # Fails at once without a connection, where the download would retry for a minute.
            get_hf_file_metadata(hf_hub_url(repository, "config.json"))
        yield {"pretrained": True}
    except (AssertionError, TypeError):  # The network's arguments are at fault.
        raise
    except Exception as error:
        raise InputError(
            f"Could not download the pretrained weights of {name} ({type(error).__name__}). Check the network "
            "connection, give a local file with --weights, or train from scratch with --no-pretrained."
        ) from error
    finally:
        logger.setLevel(level)
