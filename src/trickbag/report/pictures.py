"""Pictures inside a page."""

import base64
import io

import numpy as np
from PIL import Image
from torch import Tensor

_MAX_LOSSLESS_SIDE = 64
_HEAT_STOPS = (0, 0.35, 0.7, 1)
_HEAT_COLORS = np.array([(20, 10, 60), (150, 30, 110), (245, 110, 30), (255, 240, 110)])


def embed(pixels: np.ndarray, longest_side: int = 224) -> str:
    """A data URI for (height, width, 3 or 4) bytes. Small pictures and those with alpha stay exact."""
    image = Image.fromarray(pixels)
    image.thumbnail((longest_side, longest_side))
    kind = "png" if image.mode == "RGBA" or max(image.size) <= _MAX_LOSSLESS_SIDE else "jpeg"
    file = io.BytesIO()
    image.save(file, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def as_pixels(images: Tensor) -> np.ndarray:
    """(N, 3, height, width) from 0 to 1, as (N, height, width, 3) bytes."""
    return (images.detach().float().clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()


def with_heat(pixels: np.ndarray, heat: np.ndarray, side: int = 224) -> np.ndarray:
    """The picture in grey under a coarse map from 0 to 1, with a long side of `side`."""
    height, width = (max(1, round(side * length / max(pixels.shape[:2]))) for length in pixels.shape[:2])
    grey = np.asarray(Image.fromarray(pixels).convert("L").resize((width, height)))
    smooth = np.asarray(Image.fromarray(heat).resize((width, height), Image.Resampling.BICUBIC))
    colors = np.stack([np.interp(smooth, _HEAT_STOPS, channel) for channel in _HEAT_COLORS.T], axis=-1)
    return (0.42 * grey[..., None] + 0.58 * colors).astype(np.uint8)
