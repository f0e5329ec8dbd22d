"""Pretrained weights from the Hugging Face Hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import timm
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

from ..errors import InputError


@contextmanager
def downloading(name: str) -> Iterator[dict[str, Any]]:
    """Yield the arguments that make timm load a network's weights. Cached weights need no connection."""
    config = timm.get_pretrained_cfg(name)
    repository = None if config.hf_hub_filename else config.hf_hub_id
    if repository and isinstance(file := try_to_load_from_cache(repository, "model.safetensors"), str):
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
