"""Make the suite's data sets, each with train/ and val/ class folders, from public ones.

    python benchmarks/make_suite.py SOURCES SUITE

SOURCES holds the folders that docs/performance.md describes: flowers, clothing, solar, cifar10, fashion-mnist, steel,
chess, bccd and aerial.
"""

import argparse
import gzip
import json
import random
import shutil
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor

from trickbag.data.readers import read_index

MIN_CROPS_OF_A_CLASS = 10
TILE = 64
MARGIN = 0.1  # Around a box, as a share of its side.


def sample(source, out, count=lambda place, classes: None, val="val", val_count=None):
    """`count` gives each class's number of training images, from its place among the classes. None is all."""
    rng, classes = random.Random(0), sorted(path.name for path in (source / "train").iterdir() if path.is_dir())
    for place, name in enumerate(classes):
        for split, folder, wanted in (("train", "train", count(place, len(classes))), ("val", val, val_count)):
            files = sorted((source / folder / name).iterdir())
            (out / split / name).mkdir(parents=True)
            for file in rng.sample(files, min(wanted or len(files), len(files))):
                shutil.copy(file, out / split / name)


def boxes_of(source):
    """The split, the image, the class and the corners of each box, in Pascal VOC or COCO files."""
    for image in read_index(source).samples:
        yield from ((image.split, Path(image.path), box.label, box.corners) for box in image.boxes)


def yolo_boxes_of(source):
    images = {path.stem: path for path in source.rglob("*.jpg")}
    for file in sorted(path for path in source.rglob("*.txt") if path.stem in images):
        split = "train" if "train" in file.relative_to(source).parts else "val"
        with Image.open(images[file.stem]) as image:
            width, height = image.size
        for label, *box in map(str.split, file.read_text().splitlines()):
            x, y, w, h = map(float, box)
            corners = (x - w / 2) * width, (y - h / 2) * height, (x + w / 2) * width, (y + h / 2) * height
            yield split, images[file.stem], label, corners


def crop(boxes, out):
    """The crops of one photo share its split. The source's validation and test photos together are `val`."""
    boxes = list(boxes)
    sizes = Counter(label for split, _, label, _ in boxes if split == "train")
    for number, (split, path, label, (left, top, right, bottom)) in enumerate(boxes):
        if sizes[label] >= MIN_CROPS_OF_A_CLASS and min(right - left, bottom - top) >= 4:
            folder = out / ("train" if split == "train" else "val") / label
            folder.mkdir(parents=True, exist_ok=True)
            across, down = MARGIN * (right - left), MARGIN * (bottom - top)
            with Image.open(path) as image:
                corner = min(image.width, right + across), min(image.height, bottom + down)
                part = image.crop((max(0, left - across), max(0, top - down), *corner))
            part.convert("RGB").save(folder / f"{number}.jpg", quality=95)


def fashion(source, out):
    """The first 3,000 training and 2,000 test images of Fashion-MNIST's IDX files."""
    for split, prefix, count in (("train", "train", 3000), ("val", "t10k", 2000)):
        pixels, labels = (
            np.frombuffer(gzip.decompress((source / f"{prefix}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
            for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
        )
        for number, (image, label) in enumerate(zip(pixels.reshape(-1, 28, 28)[:count], labels, strict=False)):
            (out / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(out / split / str(label) / f"{number}.png")


def tiles(source, out):
    """Squares of aerial photos, each labelled with the class that covers most of it."""
    colors = json.loads((source / "classes.json").read_text())
    names = {ImageColor.getrgb(color): name for name, color in colors.items() if name != "ignore"}
    for file in sorted(source.glob("*/images/*.jpg")):
        photo, mask = Image.open(file), Image.open(file.parents[1] / "masks" / f"{file.stem}.png").convert("RGB")
        for left, top in product(*(range(0, side - TILE + 1, TILE) for side in photo.size)):
            box = left, top, left + TILE, top + TILE
            count, color = max(mask.crop(box).getcolors(TILE**2))
            if color in names and count > TILE**2 / 2:
                (folder := out / file.parts[-3] / names[color]).mkdir(parents=True, exist_ok=True)
                photo.crop(box).save(folder / f"{file.stem}-{left}-{top}.jpg", quality=95)


TUNING = {
    "flowers": lambda sources, out: sample(sources / "flowers", out),
    "flowers-ten": lambda sources, out: sample(sources / "flowers", out, lambda *_: 10),
    "clothing": lambda sources, out: sample(sources / "clothing", out),
    "solar": lambda sources, out: sample(sources / "solar", out),
    "cifar10-5k": lambda sources, out: sample(sources / "cifar10", out, lambda *_: 500, "test", 200),
    "cifar10-20to1": lambda sources, out: sample(
        sources / "cifar10", out, lambda place, classes: round(500 / 20 ** (place / (classes - 1))), "test", 200
    ),
    "fashion-3k": lambda sources, out: fashion(sources / "fashion-mnist", out),
}
# No default may be chosen by these: they show whether what was tuned on the others holds.
HELD_OUT = {
    "steel-crops": lambda sources, out: crop(yolo_boxes_of(sources / "steel"), out),
    "chess-crops": lambda sources, out: crop(boxes_of(sources / "chess"), out),
    "bccd-crops": lambda sources, out: crop(boxes_of(sources / "bccd"), out),
    "aerial-tiles": lambda sources, out: tiles(sources / "aerial", out),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", type=Path)
    parser.add_argument("suite", type=Path, help="a new folder")
    given = parser.parse_args()
    for name, make in (TUNING | HELD_OUT).items():
        make(given.sources, out := given.suite / name)
        counts = " / ".join(f"{len(list(out.glob(f'{split}/*/*'))):,}" for split in ("train", "val"))
        print(f"{name}: {len(list(out.glob('train/*')))} classes, {counts} images")


if __name__ == "__main__":
    main()
