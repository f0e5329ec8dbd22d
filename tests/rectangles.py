"""Made-up pictures of coloured rectangles, with their boxes and masks in the forms that labelling tools write."""

import json

import numpy as np
from pictures import COLORS, noisy, save
from PIL import Image

DENSE = {"backbone": "sprint16", "pretrained": False, "size": "32x64", "head_width": 16, "epochs": 1, "device": "cpu"}
NAMES = ("blue", "red")


def scene(rng, shape=(48, 96)):
    """A picture with a rectangle in each half, their (name, left, top, right, bottom), and a mask of 0, 1 and 2."""
    pixels, mask, boxes = noisy((120, 120, 120), rng, shape), np.zeros(shape, np.uint8), []
    for half, number in enumerate(rng.permutation(2)):
        height, width = rng.integers(0.4 * shape[0], 0.7 * shape[0]), rng.integers(0.22 * shape[1], 0.4 * shape[1])
        top, left = rng.integers(shape[0] - height), half * shape[1] // 2 + rng.integers(shape[1] // 2 - width)
        pixels[top : top + height, left : left + width] = COLORS[NAMES[number]]
        mask[top : top + height, left : left + width] = number + 1
        boxes.append((NAMES[number], int(left), int(top), int(left + width), int(top + height)))
    return pixels, boxes, mask


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def voc_object(name, *corners, extra=""):
    box = "".join(f"<{tag}>{at}</{tag}>" for tag, at in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
    return f"<object><name>{name}</name>{extra}<bndbox>{box}</bndbox></object>"


def write_voc(path, objects, filename="", shape=(0, 0)):
    """An object is XML, or a name with its box's edges. The file has VOC's first and last pixels, counted from 1."""
    inner = "".join(
        each if isinstance(each, str) else voc_object(each[0], each[1] + 1, each[2] + 1, *each[3:]) for each in objects
    )
    size = f"<size><width>{shape[1]}</width><height>{shape[0]}</height></size>"
    return write(path, f"<annotation><filename>{filename}</filename>{size}{inner}</annotation>")


def coco(boxes_by_file, ids):
    """`ids` are the categories' by name."""
    boxes = [(image, *box) for image, boxes in enumerate(boxes_by_file.values()) for box in boxes]
    return {
        "images": [{"id": image, "file_name": name} for image, name in enumerate(boxes_by_file)],
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
        "annotations": [
            {"id": n, "image_id": image, "category_id": ids[name], "bbox": [left, top, right - left, bottom - top]}
            for n, (image, name, left, top, right, bottom) in enumerate(boxes, 1)
        ],
    }


def make_boxes(root, counts, seed=0):
    """As Roboflow exports COCO, with the category ids 0 and 7."""
    rng = np.random.default_rng(seed)
    for split, count in counts.items():
        boxes = {}
        for number in range(count):
            pixels, boxes[f"{number}.png"], _ = scene(rng)
            save(pixels, root / split / f"{number}.png")
        write(root / split / "_annotations.coco.json", json.dumps(coco(boxes, {"red": 0, "blue": 7})))
    return root


def make_masks(root, counts, seed=0, paint=Image.fromarray, legend=("ground", *NAMES)):
    rng = np.random.default_rng(seed)
    for split, count in counts.items():
        (root / split / "masks").mkdir(parents=True)
        for number in range(count):
            pixels, _, mask = scene(rng)
            save(pixels, root / split / "images" / f"{number}.png")
            paint(mask).save(root / split / "masks" / f"{number}.png")
    if legend:
        write(root / "classes.json", json.dumps(legend))
    return root


def with_palette(mask, colours):
    image = Image.fromarray(np.asarray(mask, np.uint8))
    image.putpalette(np.array(colours, np.uint8).tobytes())
    return image


def save_turned(upright, path, orientation):
    """ImageStore the pixels so that the EXIF orientation sets them upright again; returns the stored ones."""
    stored = {3: upright[::-1, ::-1], 5: upright.swapaxes(0, 1), 6: np.rot90(upright), 8: np.rot90(upright, -1)}
    stored |= {2: upright[:, ::-1], 4: upright[::-1]}
    stored[7] = stored[5][::-1, ::-1]
    exif = Image.Exif()
    exif[274] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(stored[orientation].copy()).save(path, exif=exif)
    return stored[orientation]
