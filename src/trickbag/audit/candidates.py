"""Pairs of thumbnails that look roughly alike, from a forest of random projection trees.

A tree halves the pictures at the median of a random direction until a part is small, and only pictures in one part
are compared. Parts have a fixed size however alike the pictures are, so the work grows as n log n on any data.
"""

import numpy as np

from ..console import progress
from .thumbnails import SIDE

_FREQUENCIES = 6
_TREES = 24
_LEAF = 256
_NEIGHBOURS = 3
_LEAST_SIMILARITY = 0.8
_ROWS_AT_ONCE = 8192


def candidate_pairs(greys: np.ndarray) -> np.ndarray:
    """Rows of (first, second, whether one is mirrored): each picture with its few nearest."""
    outlines = _outlines(greys)
    rng = np.random.default_rng(0)
    # A neighbour is coded as 2 * row + mirrored.
    nearest = np.full((len(greys), _NEIGHBOURS), -1)
    similarity = np.full(nearest.shape, -np.inf, dtype=np.float32)
    with progress("Searching for look-alikes") as update:
        for tree in range(_TREES):
            facing, turned = _facing_one_way(outlines, rng)
            rows, scores = _nearest_in_leaves(facing, _leaves(facing, rng))
            found = 2 * rows + (turned[rows] != turned[:, None])
            scores[(found[:, :, None] == nearest[:, None, :]).any(2)] = -np.inf
            found, scores = np.hstack([nearest, found]), np.hstack([similarity, scores])
            best = np.argsort(-scores, axis=1, kind="stable")[:, :_NEIGHBOURS]
            nearest, similarity = np.take_along_axis(found, best, 1), np.take_along_axis(scores, best, 1)
            update((tree + 1) / _TREES)
    first, column = np.nonzero(similarity > _LEAST_SIMILARITY)
    second, mirrored = np.divmod(nearest[first, column], 2)
    return np.unique(np.stack([np.minimum(first, second), np.maximum(first, second), mirrored], 1), axis=0)


def _outlines(greys: np.ndarray) -> np.ndarray:
    """The lowest cosine coefficients, of unit length, so that brightness and contrast drop out."""
    frequencies = np.arange(_FREQUENCIES, dtype=np.float32)
    waves = np.cos(np.pi / SIDE * np.outer(frequencies, np.arange(SIDE, dtype=np.float32) + 0.5))
    waves[0] /= np.sqrt(2)
    outlines = np.concatenate(
        [waves @ greys[start : start + _ROWS_AT_ONCE] @ waves.T for start in range(0, len(greys), _ROWS_AT_ONCE)]
    )
    # In most pictures the slowest waves are the strongest, and would decide alone.
    outlines *= np.hypot(frequencies[:, None], frequencies) ** 0.5
    return outlines / (np.linalg.norm(outlines, axis=(1, 2), keepdims=True) + 1e-6)


def _facing_one_way(outlines: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Mirroring negates the odd columns. Turn pictures so that one and its mirror image come out the same."""
    odd = outlines[:, :, 1::2]
    turned = np.tensordot(odd, rng.standard_normal(odd.shape[1:], dtype=np.float32)) < 0
    facing = outlines.copy()
    facing[turned, :, 1::2] *= -1
    return facing.reshape(len(facing), -1), turned


def _leaves(points: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    parts = [np.arange(len(points))]
    while len(parts[0]) > _LEAF:
        along = points @ rng.standard_normal(points.shape[1], dtype=np.float32)
        ordered = ((part[along[part].argsort()], (len(part) + 1) // 2) for part in parts)
        parts = [half for part, middle in ordered for half in (part[:middle], part[middle:])]
    return parts


def _nearest_in_leaves(points: np.ndarray, leaves: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    rows = np.zeros((len(points), _NEIGHBOURS), dtype=np.int64)
    scores = np.zeros(rows.shape, dtype=np.float32)
    for leaf in leaves:
        similarity = points[leaf] @ points[leaf].T
        np.fill_diagonal(similarity, -np.inf)
        own = np.arange(len(leaf))
        for column in range(_NEIGHBOURS):
            best = similarity.argmax(1)
            rows[leaf, column], scores[leaf, column] = leaf[best], similarity[own, best]
            similarity[own, best] = -np.inf
    return rows, scores
