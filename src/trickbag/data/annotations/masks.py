"""Pairs masks with their images, and works out what their values mean."""

import zlib
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from ...console import note
from ...errors import InputError, some_of
from ..decode import header
from ..index import Split, loosely
from ..preprocess import map_in_threads
from ..scan import Folder
from .files import IMAGE_FOLDERS, LABEL_FOLDERS, Images, SplitLists, split_of_path
from .legend import IGNORED, LEGEND, Legend, Value, find_legend
from .omissions import Omissions
from .pixels import Tone, read_mask
from .samples import Masked
from .turns import Photo, turns_of_labels

_SUFFIX = "_mask"
_SHAPE_TOLERANCE = 0.03
_SHARE_OF_A_SPECK = 2e-4
_MOST_SPECKS = 16


class _Pair(NamedTuple):
    image: str
    mask: Path
    splits: list[Split | None]


class _Content(NamedTuple):
    shape: tuple[int, int]
    tones: Counter[Tone]
    has_palette: bool
    checksum: bytes


def mask_files(tree: Folder) -> list[str]:
    """Those in a masks/ beside an images/, and NAME_mask.png beside NAME.jpg as Roboflow exports them."""
    found = []
    for folder in tree.walk():
        if any(loosely(sub.name) in IMAGE_FOLDERS for sub in folder.folders):
            inner = (sub for sub in folder.folders if loosely(sub.name) in LABEL_FOLDERS)
            found += [image.path for sub in inner for image in sub.all_images()]
        if suffixed := [image.path for image in folder.images if image.path.endswith(f"{_SUFFIX}.png")]:
            stems = {image.path.rpartition(".")[0] for image in folder.images}
            found += [path for path in suffixed if path.removesuffix(f"{_SUFFIX}.png") in stems]
    return list(dict.fromkeys(found))


def read_masks(tree: Folder, images: Images, omitted: Omissions, known: Legend | None) -> tuple[list[Masked], Legend]:
    """`known` is a model's legend, which holds where the data has none."""
    lists, pairs = SplitLists(tree, "segmentation"), []
    for mask in map(Path, mask_files(tree)):
        stems = (mask.stem, mask.stem.removesuffix(_SUFFIX))
        image = next(filter(None, (images.find(stem, mask, split_of_path(mask, tree.path)) for stem in stems)), None)
        if splits := omitted.unless_whole(mask, image, lists.splits(mask, Path(image or mask).stem)):
            pairs.append(_Pair(str(image), mask, splits))
    contents = list(map_in_threads(_content, [str(pair.mask) for pair in pairs]))
    origin, legend = find_legend(tree) or ("the model", known)
    if known and legend is known and any(name not in (None, str(value)) for value, name in known.meanings):
        note(f"{tree.path} has no {LEGEND}: taking its masks' values to mean what they did in training.")
    if legend and not legend.is_coloured and _palettes_disagree(contents):
        note(
            f"The masks' palettes differ, yet {origin} names numbers. If a program has rewritten the masks, "
            f"their numbers mean nothing: name the colours in {LEGEND}."
        )
    legend = _with_void(legend or _deduced(tree.path, contents), contents, is_the_datas=legend is not known)
    meanings = dict(legend.meanings)
    photos = [_photo(pair, content.shape) for pair, content in zip(pairs, contents, strict=True)]

    samples = []
    for (image, mask, splits), content, photo, turn in zip(
        pairs, contents, photos, turns_of_labels(photos), strict=True
    ):
        if strangers := [tone for tone in content.tones if tone.value(legend) not in meanings]:
            shown = [tone.colour if tone.value(legend) is None else tone.value(legend) for tone in strangers]
            raise InputError(
                f"{mask} has values that {origin} does not list: {some_of(shown)}. "
                f'Give each a class in {LEGEND}, or list it there under "ignore".'
            )
        names = {meanings[tone.value(legend)] for tone in content.tones}
        present = tuple(sorted(filter(None, names)))
        facts: dict[str, Any] = {"source": str(mask), "shape": photo.shape, "present": present, "orientation": turn}
        samples += [Masked(image, "", split, content=content.checksum, **facts) for split in splits]
    return samples, legend


def _content(path: str) -> _Content:
    mask = read_mask(path)
    tones: Counter[Tone] = Counter()
    for code, tone in mask.tones.items():
        tones[tone] += mask.counts[code]
    checksum = zlib.crc32(mask.codes.data, zlib.crc32(ascii(sorted(mask.tones.items())).encode())).to_bytes(4)
    return _Content((mask.codes.shape[0], mask.codes.shape[1]), tones, mask.has_palette, checksum)


def _photo(pair: _Pair, mask_shape: tuple[int, int]) -> Photo:
    image, mask, _ = pair
    if not (found := header(image)):
        return Photo(image, (1, 1), 1, True, True)  # The cache will name it, and leave it out.
    (height, width), orientation = found
    upright, sideways = (
        abs(rows * width / (columns * height) - 1) <= _SHAPE_TOLERANCE
        for rows, columns in (mask_shape, mask_shape[::-1])
    )
    if upright or (sideways and orientation >= 5):
        return Photo(image, (height, width), orientation, upright, sideways)
    raise InputError(
        f"{mask} is {mask_shape[1]}x{mask_shape[0]} pixels, and its image {image} is {width}x{height}. "
        "A mask must have its image's proportions."
    )


def _deduced(root: Path, contents: list[_Content]) -> Legend:
    """Without a legend each value is a class, named after itself."""
    tones: Counter[Tone] = Counter()
    for content in contents:
        tones.update(content.tones)
    is_coloured = any(tone.number is None for tone in tones) or _palettes_disagree(contents)
    values: Counter[Value] = Counter()
    for tone, count in tones.items():
        values[str(tone.colour) if is_coloured else tone.number or 0] += count
    if sum(count < _SHARE_OF_A_SPECK * values.total() for count in values.values()) > _MOST_SPECKS:
        raise InputError(
            f"The masks in {root} have {len(values):,} values, many on very few pixels, as smoothed edges have. "
            f"Save them without smoothing; if these are classes, list them in a {LEGEND}."
        )
    is_binary = values.keys() <= {0, IGNORED}
    if IGNORED in values and not is_binary:
        note(
            f"Ignoring the {values[IGNORED] / values.total():.1%} of the masks' pixels that are {IGNORED}. "
            f"If that is a class, name the classes in a {LEGEND}."
        )
    return Legend(
        tuple((value, str(value)) for value in sorted(values) if is_binary or value != IGNORED) or ((0, "0"),)
    )


def _palettes_disagree(contents: list[_Content]) -> bool:
    """Programs that shrink PNG files give some or all their own palette, whose indices then mean nothing."""
    indexed = {tone for content in contents if content.has_palette for tone in content.tones}
    greys = {tone.colour: tone.number for content in contents if not content.has_palette for tone in content.tones}
    return len({tone.number for tone in indexed}) < len(indexed) or any(
        greys.get(tone.colour) not in (None, 0, tone.number) for tone in indexed
    )


def _with_void(legend: Legend, contents: list[_Content], is_the_datas: bool) -> Legend:
    """The number 255 marks pixels to ignore, unless it is a class. Beside only 0 it is one, and needs a name."""
    if {tone.number for content in contents for tone in content.tones} == {0, IGNORED}:
        return legend if is_the_datas else Legend(tuple(pair for pair in legend.meanings if pair != (IGNORED, None)))
    is_open = not legend.is_coloured and IGNORED not in dict(legend.meanings)
    return Legend((*legend.meanings, (IGNORED, None))) if is_open else legend
