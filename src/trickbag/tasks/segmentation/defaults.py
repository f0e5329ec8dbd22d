"""A segmenter's defaults."""

from ...hardware import Hardware
from ...planning.budget import Budget
from ...planning.plan import NetworkChoice
from ...recipe import Draft
from ..dense.backbone import Backbone
from ..dense.defaults import DenseRules
from ..dense.fpn import Head


class SegmentationRules(DenseRules):
    images_shown = 3000

    def __call__(self, draft: Draft, budget: Budget, hardware: Hardware) -> NetworkChoice:
        draft.suggest(balance=0.5)
        return super().__call__(draft, budget, hardware)

    def head(self, draft: Draft, budget: Budget, backbone: Backbone, name: str, continued: Head | None) -> Head:
        own, wanted = max(backbone.strides), draft.values.get("output_stride", self.output_stride(draft, budget))
        if wanted and wanted < own and backbone.dilate(wanted, draft.size):
            draft.suggest(output_stride=wanted)
        elif "output_stride" not in draft or wanted != own:
            because = f"the stride of {name} is {own}" + ", and it cannot be dilated" * bool(wanted and wanted < own)
            draft.force("output_stride", None, because, overridden_by="model")
        strides = (4 if min(draft.size) >= 128 else 2,)
        return continued or {"width": draft.head_width, "strides": strides, "output_stride": draft.output_stride}

    def min_crop_area(self, draft: Draft) -> float:
        return 0.05 if draft.device == "cpu" else 0.2  # A segmenter learns most from many small windows.

    def output_stride(self, draft: Draft, budget: Budget) -> int:
        return draft.output_stride or (8 if budget.gpu else 16)
