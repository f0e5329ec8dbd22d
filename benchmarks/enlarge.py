"""Make a set of 12-megapixel photos, for race.py: 400 for training and 100 for validation.

Usage: python benchmarks/enlarge.py SOURCE TARGET    (SOURCE has train/ and val/ class folders)
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image


def enlarge(path, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    Image.open(path).convert("RGB").resize((4000, 3000), Image.Resampling.BILINEAR).save(target, quality=92)


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    with ThreadPoolExecutor() as pool:
        for split, count in (("train", 400), ("val", 100)):
            paths = random.Random(0).sample(sorted(source.glob(f"{split}/*/*.jpg")), count)
            list(pool.map(enlarge, paths, [target / path.relative_to(source) for path in paths]))
