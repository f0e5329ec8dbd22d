"""Pairs of thumbnails that nearly agree, from a forest of random projection trees.

A tree halves the pictures at the median of a random direction until a part is small, and only pictures in one part
are compared. Parts have a fixed size however alike the pictures are, so the work grows as n log n on any data.
"""

from functools import cache

import numpy as np

from ..preprocess import THUMBNAIL_SIDE

_SEARCH_FREQUENCIES, _SCREEN_FREQUENCIES = 6, 10
_TREES = 10
_LEAF = 128
_NEIGHBOURS = 3
_MIN_SIMILARITY = 0.8
_MAX_TANGENT_DISTANCE = 0.05
_ROWS_AT_ONCE = 2048


def candidate_pairs(thumbnails: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Rows of (first, second, whether one is mirrored), among `rows` of the (N, side, side) thumbnails."""
    pairs = _nearest_pairs(np.concatenate([_descriptors(thumbnails[part]) for part in _parts(rows)]))
    pairs[:, :2] = rows[pairs[:, :2]]
    return np.concatenate(
        [part[_tangent_distances(thumbnails, part) < _MAX_TANGENT_DISTANCE] for part in _parts(pairs)]
    )


def _parts(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, 1 + len(rows) // _ROWS_AT_ONCE)


def _descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """The lowest DCT coefficients, of unit length, so that brightness and contrast drop out."""
    frequencies = np.arange(_SEARCH_FREQUENCIES)
    waves = np.cos(np.pi / THUMBNAIL_SIDE * np.outer(frequencies, np.arange(THUMBNAIL_SIDE) + 0.5))
    waves[0] /= np.sqrt(2)
    # In most pictures the slowest waves are the strongest, and would decide alone.
    basis = np.kron(waves, waves) * np.hypot(frequencies[:, None], frequencies).reshape(-1, 1) ** 0.5
    found = thumbnails.reshape(len(thumbnails), -1).astype(np.float32) @ basis.T.astype(np.float32)
    return found / (np.linalg.norm(found, axis=1, keepdims=True) + 1)  # The 1 keeps a blank image near zero.


def _nearest_pairs(descriptors: np.ndarray) -> np.ndarray:
    """Each picture with its few nearest."""
    rng, count = np.random.default_rng(0), len(descriptors)
    depth = ((count - 1) // _LEAF).bit_length()
    # Rows of zeros, which are near to nothing, make all leaves equally large.
    descriptors = np.pad(descriptors, ((0, -count % 2**depth), (0, 0)))
    mirror = np.resize(np.array([1, -1], np.float32), descriptors.shape[1])  # Mirroring negates the odd columns.
    found, similarities = [], []
    for _ in range(_TREES):
        # Turn the pictures so that one and its mirror image come out the same.
        turned = descriptors @ (rng.standard_normal(len(mirror), dtype=np.float32) * (mirror < 0)) < 0
        facing = np.where(turned[:, None], descriptors * mirror, descriptors)
        first, second, similarity = _nearest_in_leaves(facing, _leaves(facing, depth, rng))
        found.append((first * count + second) * 2 + (turned[first] != turned[second]))
        similarities.append(similarity)
    codes, places = np.unique(np.concatenate(found), return_index=True)
    # Sorted by the first picture, and for each the nearest first.
    codes = codes[np.argsort(codes // (2 * count) - np.concatenate(similarities)[places] / np.float64(2))]
    owners = codes // (2 * count)
    codes = codes[np.arange(len(codes)) - owners.searchsorted(owners) < _NEIGHBOURS]
    ends = np.sort(np.divmod(codes // 2, count), axis=0)
    codes = np.unique((ends[0] * count + ends[1]) * 2 + codes % 2)
    return np.stack([*np.divmod(codes // 2, count), codes % 2], axis=1)


def _leaves(points: np.ndarray, depth: int, rng: np.random.Generator) -> np.ndarray:
    """A row of places for each leaf."""
    parts = np.arange(len(points))[None]
    for along in rng.standard_normal((depth, points.shape[1]), dtype=np.float32) @ points.T:
        half = parts.shape[1] // 2
        parts = np.take_along_axis(parts, along[parts].argpartition(half, axis=1), axis=1).reshape(-1, half)
    return parts


def _nearest_in_leaves(points: np.ndarray, leaves: np.ndarray) -> list[np.ndarray]:
    """The two pictures and the similarity of each pair that is similar enough."""
    found = []
    for some in np.array_split(leaves, -(-leaves.size // _ROWS_AT_ONCE)):
        members, size = points[some], some.shape[1]
        similarity = (members @ np.ascontiguousarray(members.swapaxes(1, 2))).reshape(-1, size)
        rows = np.arange(len(similarity))
        similarity[rows, rows % size] = 0
        for _ in range(_NEIGHBOURS):
            best = similarity.argmax(1)
            scores = similarity[np.arange(len(rows)), best]
            similarity[np.arange(len(rows)), best] = 0
            is_near = scores > _MIN_SIMILARITY
            rows, similarity = rows[is_near], similarity[is_near]
            found.append((some.ravel()[rows], some[rows // size, best[is_near]], scores[is_near]))
    return [np.concatenate(column) for column in zip(*found, strict=True)]


def _tangent_distances(thumbnails: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Simard's tangent distance: the squared difference that no small shift or stretch explains."""
    basis, tangent_basis = _screening_bases()
    pixels = thumbnails[pairs[:, :2].T]
    mirrored = pairs[:, 2] == 1
    pixels[1, mirrored] = pixels[1, mirrored, :, ::-1]
    flat = pixels.reshape(2, len(pairs), THUMBNAIL_SIDE**2).astype(np.float32)
    coefficients = flat @ basis
    lengths = np.linalg.norm(coefficients, axis=2, keepdims=True) + 1e-3
    difference = np.subtract(*coefficients / lengths)
    tangents = (np.add(*flat / lengths) @ tangent_basis).reshape(len(pairs), 4, basis.shape[1])
    along = tangents @ difference[..., None]
    # The ridge keeps the moves small.
    moves = np.linalg.solve(tangents @ tangents.swapaxes(1, 2) + 0.03 * np.eye(4, dtype=np.float32), along)
    return (difference**2).sum(1) - (along * moves).sum((1, 2))


@cache
def _screening_bases() -> tuple[np.ndarray, np.ndarray]:
    """From pixels to DCT coefficients, and to how these change with a shift and a stretch along each axis."""
    side, step = THUMBNAIL_SIDE, 1e-3
    centres, frequencies = np.arange(side) + 0.5, np.arange(_SCREEN_FREQUENCIES)[:, None]

    def waves(at: np.ndarray) -> np.ndarray:
        """They fade out over three pixels at the edges, which a trimmed copy lacks."""
        return np.cos(np.pi * frequencies * at / side) * np.sin(np.pi / 6 * np.minimum(at, side - at).clip(0, 3)) ** 2

    plain = waves(centres)
    shift = (waves(centres + step) - plain) / step
    stretch = (waves(centres + step * (2 * centres / side - 1)) * (1 + 2 * step / side) - plain) / step
    radii = np.hypot(frequencies, frequencies.T).ravel()
    factors = (plain, plain), (shift, plain), (stretch, plain), (plain, shift), (plain, stretch)
    bases = np.stack([np.kron(*pair) * radii[:, None] for pair in factors])[:, (radii > 0) & (radii < len(plain) - 0.5)]
    bases = (bases - bases.mean(2, keepdims=True)).astype(np.float32)
    return bases[0].T, bases[1:].reshape(-1, side**2).T
