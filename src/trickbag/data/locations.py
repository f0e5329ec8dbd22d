"""Where trickbag keeps its own files."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    """`TRICKBAG_CACHE` if set, else the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("TRICKBAG_CACHE"):
        return Path(chosen).expanduser().absolute()
    return user_cache_path("trickbag", appauthor=False)
