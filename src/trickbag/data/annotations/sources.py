"""What in a folder may hold boxes or masks. Recognising the task and reading the labels share the search."""

from functools import cached_property

from ..scan import Folder
from .coco import CocoFile, coco_files
from .mask_search import mask_files, photos_in


class Sources:
    def __init__(self, tree: Folder) -> None:
        self.tree, self.masks = tree, mask_files(tree)

    @cached_property
    def photos(self) -> list[str]:
        return photos_in(self.tree, self.masks)

    @cached_property
    def coco(self) -> list[CocoFile]:
        return list(coco_files(self.tree))
