"""The demo data: a sample of Fashion-MNIST, shipped in the package and unpacked once."""

import hashlib
import io
import lzma
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from ..errors import InputError
from .cache.entries import cache_folder

# One array of class x image x 28 x 28; each class has its validation images first.
ARCHIVE = Path(__file__).with_name("demo_data") / "fashion-mnist.npy.xz"
CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle-boot")
VAL_PER_CLASS = 100


def demo_folder() -> Path:
    """The demo as class folders under train/ and val/, in the cache folder."""
    packed = ARCHIVE.read_bytes()
    folder = cache_folder() / f"demo-{hashlib.sha256(packed).hexdigest()[:8]}"
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".demo-", dir=folder.parent) as scratch:
            unpacked = Path(scratch, "demo")
            _unpack(packed, unpacked)
            unpacked.rename(folder)  # so that no process sees it half written
    except OSError as error:
        if not folder.is_dir():  # otherwise another process was quicker
            raise InputError(
                f"Cannot unpack the demo into {folder.parent}: {error.strerror}. "
                "Set TRICKBAG_CACHE to a folder that can be written."
            ) from None
    return folder


def _unpack(packed: bytes, folder: Path) -> None:
    images = np.load(io.BytesIO(lzma.decompress(packed)))
    for split, by_class in (("val", images[:, :VAL_PER_CLASS]), ("train", images[:, VAL_PER_CLASS:])):
        for name, of_class in zip(CLASSES, by_class, strict=True):
            class_folder = folder / split / name
            class_folder.mkdir(parents=True)
            for number, pixels in enumerate(of_class):
                Image.fromarray(pixels).save(class_folder / f"{number:04}.png", compress_level=1)
