"""Which of a folder's pictures are masks."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from statistics import median_low

from ...errors import InputError
from ..decode import Unreadable, decode
from ..folder_names import parsed, split_of_folder
from ..index import evenly_spaced, loosely
from ..scan import Folder, stem_of

_SUFFIX = re.compile(r"[-_. ](masks?|gt|seg|segmentation|labels?)$", re.IGNORECASE)
_WEAK_HINT = re.compile(r"mas(k|que|car|cher)|(y|outputs?)$", re.IGNORECASE)
_INSTANCE_MASKS = "segmentationobject"
_LAST_WORD = re.compile(r"[-_. ](\d(st|nd|rd))?[^\W\d_]+\d?$")
# What labelling tools write beside the masks, to be looked at or for another task.
_PREVIEWS = re.compile(r"^segmentation(object|class(png|npy))|visuali[sz]ation|overlay|preview|instance", re.IGNORECASE)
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


def without_last_word(path: str) -> str:
    return _LAST_WORD.sub("", stem_of(path))


def image_names(mask: str) -> list[str]:
    """What the mask's image may be called, the likeliest first. CamVid's masks end in _L, and DRIVE's in _manual1."""
    stem = stem_of(mask)
    return list(dict.fromkeys([stem, _SUFFIX.sub("", stem), without_last_word(mask)]))


def within_the_data(tree: Folder, choice: str) -> str:
    """--masks may be a path from anywhere. It is stored without the folders above the data."""
    path, root = Path(choice).expanduser().resolve(), tree.path.resolve()
    is_a_path = path.is_dir() or Path(choice).expanduser().is_absolute()
    return path.relative_to(root).as_posix() if is_a_path and path.is_relative_to(root) else choice


def chosen_masks(tree: Folder, choice: str) -> list[str]:
    """What --masks names: a folder at any depth, or a pattern of files."""
    parts = PurePath(choice.replace("\\", "/").lower()).parts
    folders = [folder for folder in tree.walk() if tuple(map(str.lower, folder.path.parts[-len(parts) :])) == parts]
    found = [image for folder in folders if folder is not tree for image in folder.all_images()]
    matching = (image for image in tree.all_images() if parts and PurePath(image).match(choice))
    return list(dict.fromkeys(found or matching))


def refuse_further_masks(tree: Folder, masks: dict[str, str], described: set[str]) -> None:
    """Refuse unused pictures that look like masks and are named after an image. `masks` are by their image."""
    by_name = {name: image for image in masks for name in (without_last_word(image), stem_of(image))}
    used = {*masks.values(), *described}
    for folder in tree.walk():
        if _PREVIEWS.search(folder.name):
            continue
        rivals = {
            path: image
            for path in folder.images
            if path not in used and (image := next(filter(None, map(by_name.get, _shortened(stem_of(path)))), None))
        }
        others = [
            path for path, image in rivals.items() if not _PREVIEWS.search(stem_of(path).removeprefix(stem_of(image)))
        ]
        if look_like_masks(others) and _flatness(others) > _flatness([rivals[path] for path in others]):
            image = rivals[others[0]]
            raise InputError(several_masks(image, masks[image], others[0]))


def several_masks(image: str, first: str, second: str) -> str:
    return (
        f"{image} has several masks: {first} and {second}. Merge them, or choose with --masks, "
        "which takes a folder's name or a pattern such as '*_mask.png'."
    )


def _shortened(stem: str) -> list[str]:
    """The name, and the name without its last one, two and three words."""
    return [stem, *(stem[: match.start()] for match in reversed(list(re.finditer(r"[-_. ]", stem))[-3:]))]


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
