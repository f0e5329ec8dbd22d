"""What in a folder may hold boxes or masks. Recognising the task and reading the labels share the search."""

from functools import cached_property

from ...errors import InputError
from ..options import DataOptions
from ..scan import Folder
from .coco import CocoFile, coco_files
from .mask_search import chosen_masks, mask_files, photos_in, within_the_data


class Sources:
    def __init__(self, tree: Folder, options: DataOptions) -> None:
        self.tree, self.options, self._found = tree, options, mask_files(tree)
        self.choice = options.masks and within_the_data(tree, options.masks)
        chosen = chosen_masks(tree, self.choice) if self.choice else []
        if options.masks and not chosen and not options.of_a_model:
            raise InputError(f"--masks {options.masks} names no folder or pattern of images within {tree.path}.")
        self.masks, self.are_masks_chosen = chosen or self._found, bool(chosen)

    @cached_property
    def photos(self) -> list[str]:
        return photos_in(self.tree, [*self._found, *self.masks])

    @cached_property
    def coco(self) -> list[CocoFile]:
        return list(coco_files(self.tree))
