"""Made-up pictures, and the audit of a folder of them."""

import numpy as np
from PIL import Image

from trickbag.audit import check_index
from trickbag.data.readers import read_index


def scene(seed, size=(120, 90)):
    """Like a photo, it has shapes of every scale, and little colour in the small ones."""
    rng = np.random.default_rng(seed)

    def layer(cells):
        return np.asarray(Image.fromarray(rng.normal(size=(cells, cells)).astype(np.float32)).resize(size))

    grey = 115 + sum(18 * layer(cells) for cells in (3, 6, 12, 24))
    return Image.fromarray(np.dstack([grey + 12 * layer(3) for _ in range(3)]).clip(0, 255).astype(np.uint8))


def write(root, images):
    for name, image in images.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name)


def check(root, images=None):
    write(root, images or {})
    return check_index(read_index(root))


def names(result, key):
    return [[path.removeprefix(result["data"])[1:].replace("\\", "/") for path in group] for group in result[key]]
