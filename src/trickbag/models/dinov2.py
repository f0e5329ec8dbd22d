"""DINOv2 (Oquab et al., 2023): a self-supervised vision transformer.

Unlike timm's, it takes any size that is a multiple of 16 and is a plain chain of stages, so it can be cut anywhere.
"""

from functools import cache

import numpy as np
import torch
from PIL import Image
from timm.layers import DropPath, Mlp
from torch import Tensor, nn
from torch.nn import functional as F

WIDTHS = {"small": 384, "base": 768}
_PATCH, _TRAINED_GRID = 16, 37
_HEAD_WIDTH, _STAGES, _BLOCKS_A_STAGE = 64, 6, 2


@cache
def _resizing(old: int, new: int) -> np.ndarray:
    """Bicubic resizing along one axis, as a (new, old) matrix."""
    return np.array(Image.fromarray(np.eye(old, dtype=np.float32)).resize((old, new), Image.Resampling.BICUBIC))


class Embedding(nn.Module):
    """From an image to a class token and a token for each patch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, width, _PATCH, _PATCH)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.empty(_TRAINED_GRID, _TRAINED_GRID, width).uniform_(-0.03, 0.03))
        self.grid_size = (1, 1)  # Of the last images, for activation maps.

    def forward(self, images: Tensor) -> Tensor:
        height, width = map(int, images.shape[2:])
        if height % _PATCH or width % _PATCH:
            raise ValueError(f"The sides must be multiples of {_PATCH}.")
        self.grid_size = grid = height // _PATCH, width // _PATCH
        down, across = (torch.tensor(_resizing(_TRAINED_GRID, count)).to(self.class_token) for count in grid)
        positions = across @ (down @ self.positions.flatten(1)).unflatten(1, (_TRAINED_GRID, -1))
        patches = (self.proj(images).permute(0, 2, 3, 1) + positions).flatten(1, 2)
        return torch.cat([self.class_token.to(patches.dtype).expand(patches.shape[0], -1, -1), patches], dim=1)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // _HEAD_WIDTH
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        if queries.is_cpu and queries.dtype == torch.bfloat16:  # There the fused kernel is half as fast.
            mixed = ((queries * _HEAD_WIDTH**-0.5) @ keys.mT).softmax(-1) @ values
        else:
            mixed = F.scaled_dot_product_attention(queries, keys, values)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, drop_path_rate: float) -> None:
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width, 1e-6), Attention(width)
        self.norm2, self.mlp = nn.LayerNorm(width, 1e-6), Mlp(width, 4 * width)
        self.scale1, self.scale2 = (nn.Parameter(torch.ones(width)) for _ in range(2))
        self.drop_path = DropPath(drop_path_rate)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.addcmul(x, self.drop_path(self.attn(self.norm1(x))), self.scale1.to(x.dtype))
        return torch.addcmul(x, self.drop_path(self.mlp(self.norm2(x))), self.scale2.to(x.dtype))


class Dinov2(nn.Module):
    """Twelve blocks, in six stages."""

    def __init__(self, width: int, num_classes: int = 1000, drop_path_rate: float = 0.0) -> None:
        super().__init__()
        rates = np.linspace(0, drop_path_rate, _STAGES * _BLOCKS_A_STAGE).reshape(_STAGES, -1).tolist()
        self.embedding = Embedding(width)
        self.stages = nn.Sequential(*(nn.Sequential(*(Block(width, rate) for rate in stage)) for stage in rates))
        self.norm, self.head = nn.LayerNorm(width, 1e-6), nn.Linear(width, num_classes)
        self.feature_info = [{"num_chs": width, "reduction": _PATCH, "module": f"stages.{n}"} for n in range(_STAGES)]

    def get_classifier(self) -> nn.Module:
        return self.head

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.norm(self.stages(self.embedding(images))[:, 0]))

    def load_published(self, published: dict[str, Tensor]) -> None:
        """From timm's state dict. Its patches are 14 pixels wide, so ours are shrunk to that by the first kernel.

        The tensors are taken over, so the network may have been built on the meta device.
        """
        kernel, positions = published["patch_embed.proj.weight"], published["pos_embed"]
        shrinking = torch.from_numpy(_resizing(_PATCH, kernel.shape[-1]))
        self.head.to_empty(device="cpu").reset_parameters()
        state = self.state_dict() | {
            "embedding.proj.weight": shrinking.T @ kernel @ shrinking,
            "embedding.proj.bias": published["patch_embed.proj.bias"],
            "embedding.class_token": published["cls_token"] + positions[:, :1],
            "embedding.positions": positions[0, 1:].unflatten(0, (_TRAINED_GRID, -1)),
        }
        for key, tensor in published.items():
            if key.startswith("blocks."):
                _, block, rest = key.replace(".ls", ".scale").removesuffix(".gamma").split(".", 2)
                stage, place = divmod(int(block), _BLOCKS_A_STAGE)
                state[f"stages.{stage}.{place}.{rest}"] = tensor
            elif key.startswith("norm."):
                state[key] = tensor
        self.load_state_dict(state, assign=True)
