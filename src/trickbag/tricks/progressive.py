"""Progressive resizing: small images while the network is learning coarse things."""

_STAGES = 4
_FULL_SIZE_FROM = 0.8


def progressive_size(progress: float, size: tuple[int, int], start: float = 0.5, multiple: int = 8) -> tuple[int, int]:
    """The size to train at: from `start` of `size`, in four equal rises, to all of it for the last fifth."""
    stage = int(progress / _FULL_SIZE_FROM * _STAGES + 1e-9)
    if stage >= _STAGES or start >= 1:
        return size
    scale = start + (1 - start) * stage / _STAGES
    height, width = (min(side, max(1, round(side * scale / multiple)) * multiple) for side in size)
    return height, width


def progressive_costs(size: tuple[int, int], start: float, points: int = _STAGES + 1) -> list[float]:
    """The work of a step, as a share of a full-size step's, at evenly spaced points of the run."""
    sizes = (progressive_size(point / points, size, start) for point in range(points))
    return [height * width / (size[0] * size[1]) for height, width in sizes]
