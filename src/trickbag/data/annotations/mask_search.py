"""Which of a folder's pictures are masks."""

import re
from collections.abc import Sequence
from statistics import median_low

from ..decode import Unreadable, decode
from ..folder_names import parsed, split_of_folder
from ..index import evenly_spaced, loosely
from ..scan import Folder, stem_of

_SUFFIX = re.compile(r"[-_. ](masks?|gt|seg|segmentation|labels?)$", re.IGNORECASE)
_WEAK_HINT = re.compile(r"mas(k|que|car|cher)|(y|outputs?)$", re.IGNORECASE)
_INSTANCE_MASKS = "segmentationobject"
_PICTURES_TRIED = 9
_MAIN_TONES, _FLAT = 16, 0.9


def mask_files(tree: Folder) -> list[str]:
    """Those in folders of masks, and NAME_mask.png beside NAME.jpg as Roboflow exports them."""
    found, suffixed = [], []
    for folder in tree.walk():
        found += [path for sub in _mask_folders(folder) for path in sub.all_images()]
        if named := [path for path in folder.images if _SUFFIX.search(path.rpartition(".")[0][-16:])]:
            stems = set(map(stem_of, folder.images))
            suffixed += [path for path in named if _SUFFIX.sub("", stem_of(path)) in stems]
    if not look_like_masks(suffixed):  # man_mask.jpg beside man.jpg may be a photo.
        suffixed = [path for path in suffixed if path.endswith("_mask.png")]
    return list(dict.fromkeys(found + suffixed))


def image_names(mask: str) -> list[str]:
    """What the mask's image may be called, the likeliest first. CamVid's masks end in _L."""
    stem = stem_of(mask)
    return [stem, _SUFFIX.sub("", stem), stem.removesuffix("_L")]


def photos_in(tree: Folder, masks: list[str]) -> list[str]:
    instances = (folder for folder in tree.walk() if loosely(folder.name) == _INSTANCE_MASKS)
    others = {*masks, *(path for folder in instances for path in folder.all_images())}
    return [path for path in tree.all_images() if path not in others]


def look_like_masks(paths: Sequence[str]) -> bool:
    return _flatness(paths) >= _FLAT


def _flatness(paths: Sequence[str]) -> float:
    """The share of a typical picture's pixels that lie in its few main tones."""
    return median_low([*map(_share_of_main_tones, evenly_spaced(paths, _PICTURES_TRIED))] or [0])


def _share_of_main_tones(path: str) -> float:
    try:
        counts = sorted(decode(path, at_least=256).image.convert("L").histogram())
    except Unreadable:
        return 0
    return sum(counts[-_MAIN_TONES:]) / sum(counts)


def _mask_folders(folder: Folder) -> list[Folder]:
    """train_masks/ beside train_images/ or train/. Where the names do not pair up, the pictures decide.

    So masks/ beside frames/ holds masks, and with_mask/ beside without_mask/ is a class.
    """
    names = {sub: parsed(sub.name) for sub in folder.folders if loosely(sub.name) != _INSTANCE_MASKS}
    others = [sub for sub, name in names.items() if name.role != "labels"]
    partners = {names[sub]._replace(role="labels") for sub in others if names[sub].role or split_of_folder(sub.name)}
    if paired := [sub for sub, name in names.items() if name in partners and sub.has_images()]:
        return paired
    named = [sub for sub, name in names.items() if name.role == "labels" or _WEAK_HINT.match(sub.name)]
    if not (flat := {sub: share for sub in named if (share := _flatness(sub.all_images())) >= _FLAT}):
        return []
    photos = [*folder.images, *(path for sub in others if sub not in flat for path in sub.all_images())]
    # Scans on a black ground are flat too, but never wholly, as masks without smoothing are.
    of_photos = _flatness(photos) if photos else 1
    return [sub for sub, share in flat.items() if of_photos < _FLAT or of_photos < share == 1]
