"""The share of edited copies that `trickbag check` finds, when they are planted among a data set's images.

Usage: python benchmarks/planted_copies.py DATA [COPIES_OF_EACH_KIND]
"""

import random
import sys
import tempfile
from dataclasses import replace

from PIL import Image, ImageEnhance, ImageOps

from trickbag.audit import check_index
from trickbag.data.decode import decode
from trickbag.data.readers import read_index


def trimmed(image, left, top, right, bottom):
    width, height = image.size
    return ImageOps.crop(image, tuple(map(round, (left * width, top * height, right * width, bottom * height))))


# Each edit, and the JPEG quality of its result.
EDITS = {
    "JPEG quality 70": (lambda image: image, 70),
    "JPEG quality 40": (lambda image: image, 40),
    "three quarters the size": (lambda image: ImageOps.scale(image, 0.75, Image.Resampling.LANCZOS), 90),
    "twice the size": (lambda image: ImageOps.scale(image, 2), 90),
    "15% brighter": (lambda image: ImageEnhance.Brightness(image).enhance(1.15), 90),
    "4% off each side": (lambda image: trimmed(image, 0.04, 0.04, 0.04, 0.04), 90),
    "8% off one side": (lambda image: trimmed(image, 0.08, 0, 0, 0), 90),
    "10% off each side": (lambda image: trimmed(image, 0.1, 0.1, 0.1, 0.1), 90),
    "mirrored": (ImageOps.mirror, 90),
}


def main(data, count=200):
    index = read_index(data)
    count = min(int(count), len(index.samples) // len(EDITS))
    originals = random.Random(0).sample(index.samples, count * len(EDITS))
    with tempfile.TemporaryDirectory() as folder:
        copies = [replace(sample, path=f"{folder}/{number}.jpg") for number, sample in enumerate(originals)]
        for number, (edit, quality) in enumerate(EDITS.values()):
            for place in range(number, len(copies), len(EDITS)):
                edit(decode(originals[place].path).image).save(copies[place].path, quality=quality)
        result = check_index(replace(index, samples=index.samples + copies))
    group_of = {path: group for group in result["duplicates"] for path in group}
    found = [original.path in group_of.get(copy.path, ()) for original, copy in zip(originals, copies, strict=True)]
    for number, name in enumerate(EDITS):
        print(f"{name:25}{sum(found[number :: len(EDITS)]) / count:7.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
