"""Recognises masks of two tones that compression or a smooth resizing has blurred."""

from collections import Counter

import numpy as np

from .legend import Value

_MIN_CONTRAST, _NOISE = 32, 8


def edge_counts(codes: np.ndarray) -> dict[int, int]:
    """For each code, its pixels that start no 2 x 2 patch of it. A blurred tone has hardly any others."""
    corner = codes[:-1, :-1]
    is_edge = np.ones(codes.shape, dtype=bool)
    is_edge[:-1, :-1] = (corner != codes[1:, :-1]) | (corner != codes[:-1, 1:]) | (corner != codes[1:, 1:])
    return dict(zip(*(part.tolist() for part in np.unique(codes[is_edge], return_counts=True)), strict=True))


def nearest_tones(counts: Counter[Value], thin: set[Value]) -> dict[Value, Value]:
    """If there are two main tones and all others are blends or noise, the main one for each other. Else empty."""
    points = {value: np.array([value] if isinstance(value, int) else [*bytes.fromhex(value[1:])]) for value in counts}

    def distance(one: Value, other: Value) -> int:
        return int(np.abs(points[one] - points[other]).max())

    commonest = [value for value, _ in counts.most_common()]
    apart = [value for value in commonest if distance(value, commonest[0]) >= _MIN_CONTRAST]
    if not apart or commonest[0] in thin:
        return {}
    # Thin lines may have no patch of their own tone, which is then the farthest.
    second = next(
        (value for value in apart if value not in thin), max(apart, key=lambda value: distance(value, commonest[0]))
    )
    dark, light = sorted((commonest[0], second), key=lambda value: points[value].sum())
    others = [value for value in commonest if value not in (dark, light)]
    near_light = [value for value in others if distance(value, light) <= _NOISE]
    between = [value for value in others if min(distance(value, dark), distance(value, light)) > _NOISE]
    # A sharp filter overshoots a little, and a third tone by more.
    if any(max(distance(value, dark), distance(value, light)) > 1.25 * distance(dark, light) for value in between):
        return {}
    # Small numbers alone are classes, and so is one tone in between, such as a trimap's outline.
    if not (near_light or len(between) > 1) or not thin.issuperset(others):
        return {}
    return {
        value: min((dark, light), key=lambda main: np.square(points[value] - points[main]).sum()) for value in others
    }
