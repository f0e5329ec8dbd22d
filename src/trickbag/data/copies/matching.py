"""Decide whether two files show one picture.

Two different pairs of trousers can be closer than a photo and its own copy, so no single distance will do. At 32
pixels the limit follows the picture: an intricate one may be trimmed and degraded, while a plain one must agree almost
exactly. A pair that passes must also agree at up to 128 pixels, where two exposures of like things differ by more
than their compression explains.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from ...console import progress
from ..decode import Unreadable, decode
from ..index import Location
from ..threads import map_in_threads

_SIDE, _FINE_SIDE, _TINT_SIDE = 32, 128, 4
_PAIRS_AT_ONCE = 32
_FILES_KEPT = 1024
_PLACES_IN_A_PIXEL = 32
_IN_PLACE = np.zeros((1, 2, 2), dtype=np.float32)
_TILE = 4
_ALIGNING_BLURS = (1.5, 1.0, 0.8)
_FINE_BLUR, _COARSE_BLUR = 0.6, 1.6

# In levels of 255.
_NOISE = 3
_ROUNDING = 0.3
_MAX_LIGHT = 45
_MAX_TINT, _MAX_PLAIN_TINT = 30, 14

_MAX_GAIN = 1.45
_SAME_GAIN, _SAME_PLACE = 1.04, 0.3  # a ratio; pixels
_MAX_CREST = 5.5
_TONES, _MAIN_TONES, _MAX_FLATNESS = 16, 3, 0.8
# Shares of the detail's energy.
_MAX_PLAIN_MISMATCH = 0.008
_MAX_MISMATCH = 0.13
_MISMATCH_FOR_INTRICACY = 0.7
_RESAMPLING_ERROR = 0.4

# Errors, over what compression and resampling may explain.
_MAX_EXCESS, _MAX_ONE_SIDED_EXCESS, _MAX_SPOT = 0.48, 0.35, 2.5
_MAX_SPOT_AFTER_EDITS = 20  # Brightening clips highlights, and trimming misplaces fine detail.


class _Reduced(NamedTuple):
    """One file, squashed."""

    grey: np.ndarray  # 32 x 32
    tint: np.ndarray  # 4 x 4 x 2: Cb and Cr
    fine: Image.Image  # In grey, with sides of at most 128.
    compression_noise: float  # The variance that it would add to a pixel, were the image reduced to one.


def matches(image_of: Callable[[int], Location], pairs: np.ndarray) -> np.ndarray:
    """A verdict for each row of (first, second, whether one is mirrored)."""
    read = lru_cache(_FILES_KEPT)(lambda row: _reduced(image_of(row)))

    def judge(part: np.ndarray) -> np.ndarray:
        return _judge(
            [(read(first), _mirrored(read(second)) if turn else read(second)) for first, second, turn in part]
        )

    parts = np.array_split(pairs, -(-len(pairs) // _PAIRS_AT_ONCE)) if len(pairs) else []
    verdicts = [np.zeros(0, dtype=bool)]
    with progress("Comparing look-alikes") as update:
        for done, verdict in enumerate(map_in_threads(judge, parts), 1):
            verdicts.append(verdict)
            update(done / len(parts))
    return np.concatenate(verdicts)


def _reduced(location: Location) -> _Reduced:
    try:
        decoded = decode(location, at_least=2 * _FINE_SIDE)
    except Unreadable:  # It could be read a moment ago. Black matches nothing.
        decoded = decode(Image.new("L", (1, 1)))
    image = decoded.image
    side = max(_SIDE, min(_FINE_SIDE, *image.size) // 8 * 8)
    small = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).convert("YCbCr")
    return _Reduced(
        np.asarray(small)[..., 0],
        np.asarray(small.reduce(_SIDE // _TINT_SIDE))[..., 1:],
        image.convert("L").resize((side, side), Image.Resampling.LANCZOS),
        decoded.quantization_step**2 / 12 / (decoded.shape[0] * decoded.shape[1]),
    )


def _mirrored(file: _Reduced) -> _Reduced:
    fine = file.fine.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return file._replace(grey=file.grey[:, ::-1], tint=file.tint[:, ::-1], fine=fine)


def _judge(pairs: list[tuple[_Reduced, _Reduced]]) -> np.ndarray:
    greys = np.array([[file.grey for file in pair] for pair in pairs], np.float32).swapaxes(0, 1)
    tint = np.ptp([[file.tint for file in pair] for pair in pairs], axis=1).max((1, 2, 3))
    light, contrast = greys.mean((2, 3)), greys.std((2, 3)) + _ROUNDING
    gain = contrast.max(0) / contrast.min(0)
    first, second = (greys - light[..., None, None]) * (contrast.mean(0) / contrast)[..., None, None]
    warp = _alignment(first, second, _IN_PLACE, _ALIGNING_BLURS)
    is_still = (gain < _SAME_GAIN) & (np.abs(warp).sum(2).max(1) < _SAME_PLACE)
    alike = (tint < _MAX_TINT) & (gain < _MAX_GAIN) & (np.ptp(light, axis=0) < _MAX_LIGHT)
    alike &= _agree(first, second, warp, is_still, tint)
    for at in np.flatnonzero(alike):
        alike[at] = _agree_finely(*pairs[at], warp[at, None], is_still[at])
    return alike


def _agree(
    first: np.ndarray, second: np.ndarray, warp: np.ndarray, is_still: np.ndarray, tint: np.ndarray
) -> np.ndarray:
    """Compare pictures that have been brought to one brightness and contrast."""
    agrees = _agree_in_place(_detail(first, _IN_PLACE, 0), _detail(second, _IN_PLACE, 0)) & (tint < _MAX_PLAIN_TINT)
    ours, theirs = _detail(first, warp, _margin(first)), _detail(second, -warp, _margin(first))
    mismatch, cover = _mismatch(ours, theirs)
    if (close := mismatch < _MAX_MISMATCH).any():  # The tests below are costly.
        limit = _MISMATCH_FOR_INTRICACY * _intricacy((ours + theirs)[close]) ** 2 * cover[close] ** 3
        # On an empty background, any moved or larger shape would pass for a trimmed one.
        is_busy = _flatness(first[close]) + _flatness(second[close]) < 2 * _MAX_FLATNESS
        agrees[close] |= (mismatch[close] < limit) & is_busy
    # Compression spreads its errors. With one light and one framing, a lone spot is a change in the scene.
    return agrees & ~(is_still & (_crest(ours - theirs, cover) > _MAX_CREST))


def _agree_finely(one: _Reduced, other: _Reduced, warp: np.ndarray, is_still: bool) -> bool:
    """Whether compression and resampling explain the difference, at each frequency and in each place."""
    side = min(one.fine.width, other.fine.width)
    both = np.array([[file.fine.resize((side, side), Image.Resampling.LANCZOS)] for file in (one, other)], np.float32)
    contrast = both.std((2, 3), keepdims=True) + _ROUNDING
    first, second = both * (contrast.mean() / contrast)
    warp = _alignment(first, second, warp * (side / _SIDE), _ALIGNING_BLURS[-1:])
    ours, theirs = _detail(first, warp, _margin(first)), _detail(second, -warp, _margin(first))
    noise = (one.compression_noise + other.compression_noise) * side**2 + _ROUNDING
    errors, energies = _tiles((ours - theirs) ** 2), _tiles(ours**2 + theirs**2)
    spot = (errors / (noise + 10 * np.median(errors) + 0.02 * energies)).max()
    if spot > (_MAX_SPOT if is_still else _MAX_SPOT_AFTER_EDITS):
        return False
    # In the spectrum, the stripes and outlines that look-alikes share fill few places, and their grain all others.
    window, response = _spectral_weights(ours.shape[1])
    spectra = np.fft.rfft2(np.concatenate([ours, theirs]) * window) / len(window)
    expected = noise * response + _RESAMPLING_ERROR * (np.abs(spectra) ** 2).sum(0) + 1e-9
    # A copy may have gained noise or lost detail. In two pictures, each has something that the other lacks.
    own = np.abs(spectra) ** 2 - (spectra[0] * spectra[1].conj()).real
    excess = 2 * (own / expected)[:, response > 0.1].mean(1) / max(1, 96 / side) ** 0.4  # Tiny images lose more.
    return excess.mean() < _MAX_EXCESS or excess.min() < _MAX_ONE_SIDED_EXCESS


@cache
def _spectral_weights(side: int) -> tuple[np.ndarray, np.ndarray]:
    """A window that fades the edges, and the share of each frequency's power that `_detail` lets through."""
    fade = np.minimum(1, 3 * np.hanning(side + 2)[1:-1])
    squares = 2 * np.pi**2 * (np.fft.fftfreq(side)[:, None] ** 2 + np.fft.rfftfreq(side) ** 2)
    response = (np.exp(-squares * _FINE_BLUR**2) - np.exp(-squares * _COARSE_BLUR**2)) ** 2
    return np.outer(fade, fade).astype(np.float32), response


def _margin(images: np.ndarray) -> int:
    """The pixels at each edge that only one of two aligned pictures may have. What is left divides into tiles."""
    return -(-images.shape[1] // _SIDE) * 2


def _agree_in_place(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    error, energy = ((ours - theirs) ** 2).mean((1, 2)), (ours**2 + theirs**2).mean((1, 2))
    return error + _ROUNDING**2 < _MAX_PLAIN_MISMATCH * energy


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


def _alignment(first: np.ndarray, second: np.ndarray, warp: np.ndarray, blurs: tuple[float, ...]) -> np.ndarray:
    """The warp of `first` that meets the opposite warp of `second`, by Lucas and Kanade's method from `warp`."""
    margin = _margin(first)
    reach = np.linspace(-1, 1, first.shape[1], dtype=np.float32)[margin:-margin]
    for blur in blurs:
        ours, theirs = _warped(first, warp, blur, margin), _warped(second, -warp, blur, margin)
        both = ours + theirs
        down, across = np.gradient(both, axis=(1, 2))
        # The last two take up a change of contrast and brightness.
        effects = np.stack([down, down * reach[:, None], across, across * reach, both, np.ones_like(both)], 1)
        effects = effects.reshape(len(first), 6, -1)
        error = (theirs - ours).reshape(len(first), -1, 1)
        step = np.linalg.solve(effects @ effects.swapaxes(1, 2) + np.eye(6), effects @ error)
        warp = warp + step[:, :4].reshape(-1, 2, 2)
    return warp


def _detail(images: np.ndarray, warp: np.ndarray, margin: int) -> np.ndarray:
    return _warped(images, warp, _FINE_BLUR, margin) - _warped(images, warp, _COARSE_BLUR, margin)


def _warped(images: np.ndarray, warp: np.ndarray, blur: float, margin: int) -> np.ndarray:
    """Blur and move in one step. `warp` is (N, axis, 2): a shift, and a stretch as pixels at the edge."""
    side = images.shape[1]
    centres = np.arange(side) + warp[..., :1] + warp[..., 1:] * np.linspace(-1, 1, side)
    places = np.rint(centres[..., margin : side - margin].clip(0, side - 1) * _PLACES_IN_A_PIXEL).astype(np.intp)
    weights = _kernels(side, blur)[places]
    return weights[:, 0] @ images @ weights[:, 1].swapaxes(1, 2)


@cache
def _kernels(side: int, blur: float) -> np.ndarray:
    """Gaussian weights for a row of pixels, around each of many places along it."""
    centres = np.arange((side - 1) * _PLACES_IN_A_PIXEL + 1) / _PLACES_IN_A_PIXEL
    weights = np.exp(-0.5 * ((centres[:, None] - np.arange(side)) / blur) ** 2).round(6)  # denormal numbers are slow
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _tiles(images: np.ndarray) -> np.ndarray:
    means = np.eye(images.shape[1] // _TILE, dtype=np.float32).repeat(_TILE, axis=1) / _TILE
    return (means @ images @ means.T).reshape(len(images), -1)
