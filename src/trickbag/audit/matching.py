"""Decide whether two thumbnails show one picture.

Two different pairs of trousers can be closer than a photo and its own copy, so no single distance will do. The limit
follows the picture: an intricate one may be trimmed and degraded, while a plain one must agree almost exactly.
"""

from functools import cache

import numpy as np

from ..console import progress
from ..data.threads import map_in_threads
from .thumbnails import SIDE

_PAIRS_AT_ONCE = 256
_PIXELS = np.arange(SIDE, dtype=np.float32)
_FROM_CENTRE = (_PIXELS - _PIXELS.mean()) / _PIXELS.mean()
_PLACES_IN_A_PIXEL = 32
_IN_PLACE = np.zeros((1, 2, 2), dtype=np.float32)
_MARGIN = 2  # pixels that only one of two aligned pictures may have
_TILE = 4
_ALIGNING_BLURS = (1.5, 1.0, 0.8)
_FINE_BLUR, _COARSE_BLUR = 0.6, 1.6

# In levels of 255.
_NOISE = 3
_ROUNDING = 0.3
_MOST_LIGHT = 45
_MOST_TINT, _MOST_PLAIN_TINT = 30, 14

_MOST_GAIN = 1.45
_SAME_GAIN, _SAME_PLACE = 1.04, 0.3  # a ratio; pixels
_MOST_CREST = 5.5
_TONES, _MAIN_TONES, _MOST_FLATNESS = 16, 3, 0.8
# Shares of the detail's energy.
_MOST_PLAIN_MISMATCH = 0.008
_MOST_MISMATCH = 0.13
_MISMATCH_FOR_INTRICACY = 0.7


def matches(greys: np.ndarray, tints: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """A verdict for each row of (first, second, whether one is mirrored)."""
    verdicts = np.zeros(len(pairs), dtype=bool)
    parts = [slice(start, start + _PAIRS_AT_ONCE) for start in range(0, len(pairs), _PAIRS_AT_ONCE)]
    judged = map_in_threads(lambda part: _judge(_both(greys, pairs[part]), _both(tints, pairs[part])), parts)
    with progress("Comparing look-alikes") as update:
        for part, verdict in zip(parts, judged, strict=True):
            verdicts[part] = verdict
            update(part.start / len(pairs))
    return verdicts


def _judge(greys: np.ndarray, tints: np.ndarray) -> np.ndarray:
    tint = np.ptp(tints, axis=0).max((1, 2, 3))
    light, contrast = greys.mean((2, 3)), greys.std((2, 3)) + _ROUNDING
    gain = contrast.max(0) / contrast.min(0)
    alike = (tint < _MOST_TINT) & (gain < _MOST_GAIN) & (np.ptp(light, axis=0) < _MOST_LIGHT)
    if alike.any():
        first, second = (greys - light[..., None, None]) * (contrast.mean(0) / contrast)[..., None, None]
        alike[np.flatnonzero(alike)] = _agree(first[alike], second[alike], gain[alike], tint[alike])
    return alike


def _both(images: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    both = images[pairs[:, :2].T].astype(np.float32)
    mirrored = pairs[:, 2] == 1
    both[1, mirrored] = both[1, mirrored, :, ::-1]
    return both


def _agree(first: np.ndarray, second: np.ndarray, gain: np.ndarray, tint: np.ndarray) -> np.ndarray:
    """Compare pictures that have been brought to one brightness and contrast."""
    agrees = _agree_in_place(_detail(first, _IN_PLACE, 0), _detail(second, _IN_PLACE, 0)) & (tint < _MOST_PLAIN_TINT)
    warp = _alignment(first, second)
    ours, theirs = _detail(first, warp, _MARGIN), _detail(second, -warp, _MARGIN)
    mismatch, cover = _mismatch(ours, theirs)
    if (close := mismatch < _MOST_MISMATCH).any():  # Few pairs are, and the tests below are costly.
        limit = _MISMATCH_FOR_INTRICACY * _intricacy((ours + theirs)[close]) ** 2 * cover[close] ** 3
        # On an empty background, any moved or larger shape would pass for a trimmed one.
        is_busy = _flatness(first[close]) + _flatness(second[close]) < 2 * _MOST_FLATNESS
        agrees[close] |= (mismatch[close] < limit) & is_busy

    # Compression spreads its errors. With one light and one framing, a lone spot is a change in the scene.
    is_still = (gain < _SAME_GAIN) & (np.abs(warp).sum(2).max(1) < _SAME_PLACE)
    return agrees & ~(is_still & (_crest(ours - theirs, cover) > _MOST_CREST))


def _agree_in_place(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    error, energy = ((ours - theirs) ** 2).mean((1, 2)), (ours**2 + theirs**2).mean((1, 2))
    return error + _ROUNDING**2 < _MOST_PLAIN_MISMATCH * energy


def _mismatch(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The error tile by tile, so that faint texture counts like a bold outline, and the share of tiles with detail."""
    error, energy = _tiles((ours - theirs) ** 2), _tiles(ours**2 + theirs**2)
    cover = (energy / (energy + _NOISE**2)).mean(1) + 1e-6
    return (error / (energy + _NOISE**2)).mean(1) / cover, cover


def _intricacy(detail: np.ndarray) -> np.ndarray:
    """The share of the detail that two singular vectors leave unexplained: near 0 for bars, boxes and outlines."""
    energies = np.linalg.eigvalsh(detail @ detail.swapaxes(1, 2))
    return energies[:, :-2].sum(1) / (energies.sum(1) + 1e-6)


def _flatness(images: np.ndarray) -> np.ndarray:
    """The share of the pixels in the commonest few tones."""
    pixels = images.reshape(len(images), -1)
    tones = (pixels - pixels.min(1, keepdims=True)) * _TONES // (np.ptp(pixels, axis=1, keepdims=True) + 1)
    shares = np.stack([(tones == tone).mean(1) for tone in range(_TONES)], 1)
    return np.sort(shares)[:, -_MAIN_TONES:].sum(1)


def _crest(error: np.ndarray, cover: np.ndarray) -> np.ndarray:
    """The largest error over the usual one."""
    return np.abs(error).max((1, 2)) / (np.sqrt((error**2).mean((1, 2)) / cover) + _ROUNDING)


def _alignment(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The warp of `first` that meets the opposite warp of `second`, by Lucas and Kanade's method."""
    warp = _IN_PLACE.repeat(len(first), axis=0)
    reach = _FROM_CENTRE[_MARGIN:-_MARGIN]
    for blur in _ALIGNING_BLURS:
        ours, theirs = _warped(first, warp, blur, _MARGIN), _warped(second, -warp, blur, _MARGIN)
        both = ours + theirs
        down, across = np.gradient(both, axis=(1, 2))
        # The last two take up a change of contrast and brightness.
        effects = np.stack([down, down * reach[:, None], across, across * reach, both, np.ones_like(both)], 1)
        effects = effects.reshape(len(first), 6, -1)
        error = (theirs - ours).reshape(len(first), -1, 1)
        step = np.linalg.solve(effects @ effects.swapaxes(1, 2) + np.eye(6), effects @ error)
        warp += step[:, :4].reshape(-1, 2, 2)
    return warp


def _detail(images: np.ndarray, warp: np.ndarray, margin: int) -> np.ndarray:
    return _warped(images, warp, _FINE_BLUR, margin) - _warped(images, warp, _COARSE_BLUR, margin)


def _warped(images: np.ndarray, warp: np.ndarray, blur: float, margin: int) -> np.ndarray:
    """Blur and move in one step. `warp` is (N, axis, 2): a shift, and a stretch as pixels at the edge."""
    inner = slice(margin, SIDE - margin)
    centres = np.clip(_PIXELS[inner] + warp[..., :1] + warp[..., 1:] * _FROM_CENTRE[inner], 0, SIDE - 1)
    weights = _kernels(blur)[np.rint(centres * _PLACES_IN_A_PIXEL).astype(np.intp)]
    return weights[:, 0] @ images @ weights[:, 1].swapaxes(1, 2)


@cache
def _kernels(blur: float) -> np.ndarray:
    """Gaussian weights for a row of pixels, around each of many places along it."""
    centres = np.arange((SIDE - 1) * _PLACES_IN_A_PIXEL + 1) / _PLACES_IN_A_PIXEL
    weights = np.exp(-0.5 * ((centres[:, None] - _PIXELS) / blur) ** 2).round(6)  # denormal numbers are slow
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _tiles(images: np.ndarray) -> np.ndarray:
    means = np.eye(images.shape[1] // _TILE, dtype=np.float32).repeat(_TILE, axis=1) / _TILE
    return (means @ images @ means.T).reshape(len(images), -1)
