"""RoIAlign over a pyramid, as one gather."""

import torch
from torch import Tensor, nn


class RoIAlign(nn.Module):
    """torchvision's aligned RoIAlign with one sample a bin, from the last level where a box spans `side` cells.

    On a CPU its gradient is many times faster than torchvision's, and its shapes do not depend on the boxes.
    """

    def __init__(self, strides: tuple[int, ...], side: int) -> None:
        super().__init__()
        self.strides, self.side = strides, side

    def forward(self, features: dict[str, Tensor], boxes: list[Tensor], _: object = None) -> Tensor:
        """(boxes, channels, side, side), for a list of each image's boxes."""
        levels = list(features.values())
        # All levels' cells in one table, so that one gather serves boxes of any level.
        cells = torch.cat([maps.permute(0, 2, 3, 1).flatten(1, 2) for maps in levels], dim=1)
        rois = torch.cat(boxes)
        image = torch.cat([torch.full_like(each[:, 0], number, dtype=torch.int64) for number, each in enumerate(boxes)])
        sides = rois[:, 2:] - rois[:, :2]
        area = sides[:, 0] * sides[:, 1]
        level = torch.zeros_like(image)
        for stride in self.strides[1:]:
            level = level + (area >= (stride * self.side) ** 2).long()

        layouts, cells_an_image = [], 0
        for stride, maps in zip(self.strides, levels, strict=True):
            layouts.append((cells_an_image, stride, *maps.shape[2:]))
            cells_an_image += maps.shape[2] * maps.shape[3]
        first, stride_of, height, width = image.new_tensor(layouts)[level].unbind(1)
        centres = (torch.arange(self.side, device=rois.device) + 0.5) / self.side

        def neighbours(axis: int, length: Tensor) -> tuple[Tensor, Tensor]:
            """Along one axis, the two cells on either side of each bin's centre, and their shares."""
            last = (length - 1).to(rois)[:, None]
            place = (rois[:, axis, None] + centres * sides[:, axis, None]) / stride_of[:, None] - 0.5
            place = place.nan_to_num().clamp(min=0).minimum(last)
            before = place.floor()
            ends = torch.stack([before, (before + 1).minimum(last)], dim=2).long()
            return ends, torch.stack([1 - (place - before), place - before], dim=2)

        (columns, across), (rows, down) = neighbours(0, width), neighbours(1, height)
        rows = (image * cells_an_image + first)[:, None, None] + rows * width[:, None, None]
        places = rows[:, :, None, :, None] + columns[:, None, :, None, :]
        weights = down[:, :, None, :, None] * across[:, None, :, None, :]
        corners = cells.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, (-1, 4))
        return (corners * weights.reshape(-1, 4, 1)).sum(1).unflatten(0, (-1, self.side, self.side)).permute(0, 3, 1, 2)
