"""Notice classes that are each other's mirror images, such as arrows left and right. Flips would merge them."""

import numpy as np
from PIL import Image

from ..data.dataset import Split
from ..recipe import Choices

_MOST_IMAGES, _MOST_OF_A_CLASS = 1200, 60
_FEWEST_TURNED = 8  # More out of a class than into it. Fewer could be chance.
_SIDE, _BLOCK, _DIRECTIONS = 32, 4, 16
_AS_NEAR = 1.25


def settle_flips(choices: Choices, train: Split, classes: list[str]) -> None:
    """Withdraw the flips that the planner suggested, if they would change labels."""
    if not choices["flip"] or {"flip", "alternate_flips"} & {*choices.given, *choices.preset}:
        return
    if pair := _mirrored_pair(train, train.labels(classes)):
        choices.values |= {"flip": False, "alternate_flips": False}
        first, second = (classes[number] for number in sorted(pair))
        choices.notes.append(f"Mirrored, the images of {first} look like {second}, so flips are off.")


def _mirrored_pair(train: Split, labels: np.ndarray) -> tuple[int, int] | None:
    quota = min(_MOST_OF_A_CLASS, _MOST_IMAGES // (labels.max() + 1))
    if quota < _FEWEST_TURNED:
        return None
    is_taken = np.zeros(len(labels), dtype=bool)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        is_taken[members[np.linspace(0, len(members) - 1, quota).astype(int)]] = True
    grey = np.stack([_thumbnail(pixels) for pixels in train.where(is_taken).views()])
    pairs = (_turned(describe(grey), describe(grey[..., ::-1]), labels[is_taken]) for describe in (_layout, _edges))
    return next(filter(None, pairs), None)


def _thumbnail(pixels: np.ndarray) -> np.ndarray:
    grey = Image.fromarray(pixels).convert("L").resize((_SIDE, _SIDE), Image.Resampling.BOX)
    return np.asarray(grey, dtype=np.float32)


def _layout(grey: np.ndarray) -> np.ndarray:
    """Where it is light and where dark."""
    blocks = grey.reshape(len(grey), _SIDE // _BLOCK, _BLOCK, -1, _BLOCK).mean((2, 4)).reshape(len(grey), -1)
    return blocks - blocks.mean(1, keepdims=True)


def _edges(grey: np.ndarray) -> np.ndarray:
    """How much edge faces each way, wherever it lies."""
    down, right = (slope.reshape(len(grey), -1) for slope in np.gradient(grey, axis=(1, 2)))
    directions = np.round(np.arctan2(down, right) / (2 * np.pi) * _DIRECTIONS) % _DIRECTIONS
    strengths = down**2 + right**2
    return np.stack([(strengths * (directions == each)).sum(1) for each in range(_DIRECTIONS)], axis=1)


def _turned(plain: np.ndarray, mirrored: np.ndarray, labels: np.ndarray) -> tuple[int, int] | None:
    """A class whose images have their nearest neighbours in it, and once mirrored have as near ones in another."""
    (before, distances), (after, mirrored_distances) = (_nearest(each, plain, labels) for each in (plain, mirrored))
    for label in np.unique(labels):
        members = labels == label
        turned = members & (before == label) & (after != label)
        lost = turned.sum() - (members & (before != label) & (after == label)).sum()
        if lost < max(_FEWEST_TURNED, members.sum() / 2):
            continue
        # Shoes that all point left are like nothing once mirrored, and remain shoes.
        if np.median(mirrored_distances[turned]) <= _AS_NEAR * np.median(distances[turned]) + 0.01:
            return label, int(np.bincount(after[turned]).argmax())
    return None


def _nearest(features: np.ndarray, known: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The label of each row's nearest other row in `known`, and the angle between them."""
    left, right = (each / np.linalg.norm(each, axis=1, keepdims=True).clip(1e-9) for each in (features, known))
    cosines = left @ right.T
    np.fill_diagonal(cosines, -1)
    return labels[cosines.argmax(1)], np.arccos(cosines.max(1).clip(-1, 1))
