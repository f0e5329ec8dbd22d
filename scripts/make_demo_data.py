"""Pack the demo's sample of Fashion-MNIST: python scripts/make_demo_data.py FOLDER_OF_IDX_FILES"""

import argparse
import gzip
import io
import lzma
from pathlib import Path

import numpy as np

from trickbag.data.demo import ARCHIVE, CLASSES, VAL_PER_CLASS

MAX_BYTES = 3_000_000
# Pixels have no alignment to exploit, and the one before predicts the next.
FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 6, "lc": 4, "lp": 0, "pb": 0}]


def images_by_class(folder: Path, prefix: str) -> np.ndarray:
    def read(name: str, header_bytes: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    images, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
    return np.stack([images[labels == label] for label in range(len(CLASSES))])


def pack(images: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, images)
    return lzma.compress(buffer.getvalue(), filters=FILTERS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the four gzipped IDX files")
    folder = parser.parse_args().folder
    val = images_by_class(folder, "t10k")[:, :VAL_PER_CLASS]
    images = np.concatenate([val, images_by_class(folder, "train")], axis=1)

    budget = MAX_BYTES - ARCHIVE.with_name("LICENSE.txt").stat().st_size
    per_class = 820  # too many; the packed size is near enough proportional to shrink from there
    while len(packed := pack(images[:, :per_class])) > budget:
        per_class = per_class * budget // len(packed)
    ARCHIVE.write_bytes(packed)
    print(f"{per_class - VAL_PER_CLASS} training images per class, {len(packed):,} bytes")


if __name__ == "__main__":
    main()
