"""Pairs masks with their images, and works out what their values mean."""

import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from ...console import note
from ...errors import InputError, some_of
from ..annotations import mask_search
from ..annotations.files import Images, Photo, SplitLists, read_headers, split_of_path, turns_of_labels
from ..annotations.legend import IGNORED, LEGEND, Legend, Value, find_legend
from ..annotations.pixels import Tone, edge_counts, nearest_tones, read_mask
from ..annotations.samples import Masked
from ..cache.catalog import remembered
from ..decode import Header
from ..index import DataOptions, Index, SplitName
from ..scan import Folder
from .base import DataPath, annotated_index

_SHAPE_TOLERANCE = 0.03
_SHARE_OF_A_SPECK = 2e-4
_MAX_SPECKS, _MAX_THIN = 16, 4
_THIN = 0.6  # The share of a value's pixels that border on another.
_BLACK = "#000000"
_DARKEST_SHADE, _GAP_OF_SHADES = 64, 16


class _Pair(NamedTuple):
    image: str
    mask: Path
    splits: list[SplitName | None]


class _Content(NamedTuple):
    shape: tuple[int, int]
    tones: Counter[Tone]
    edges: Counter[Tone]  # The pixels of each tone that border on another.
    has_palette: bool
    checksum: bytes

    @classmethod
    def from_json(cls, shape: list[int], tones: list[list[Any]], has_palette: bool, checksum: int) -> "_Content":
        counts: Counter[Tone] = Counter()
        edges: Counter[Tone] = Counter()
        for number, colour, count, at_edges in tones:
            counts[Tone(number, colour)] += count
            edges[Tone(number, colour)] += at_edges
        return cls((shape[0], shape[1]), counts, edges, has_palette, checksum.to_bytes(4))


class MaskFolders:
    layout, task = "images with masks", "segment"

    def matches(self, data: DataPath) -> bool:
        if data.options.task or data.options.masks:
            return data.path.is_dir()
        return bool(data.masks) and not (data.has_metadata or data.class_folders)

    def read(self, data: DataPath) -> Index:
        tree, given = data.tree, data.options.masks
        choice = given and mask_search.within_the_data(tree, given)
        chosen = mask_search.chosen_masks(tree, choice) if choice else []
        if given and not chosen and given not in data.options.inherited:
            raise InputError(f"--masks {given} names no folder or pattern of images within {tree.path}.")
        images = Images(tree.path, mask_search.photos_in(tree, [*data.masks, *chosen]))
        pairs = _pairs(tree, chosen or data.masks, images)
        if not chosen:
            mask_search.refuse_further_masks(tree, {pair.image: str(pair.mask) for pair in pairs}, images.described)
        samples, legend = _samples(tree, pairs, data.options, data.legend)
        images.report_skipped()
        expected = "masks. Segmentation needs images/ beside masks/, or VOC's JPEGImages/ beside SegmentationClass/"
        index = annotated_index(data, samples, expected, legend)
        if len(index.classes) > IGNORED:
            raise InputError(
                f"The masks in {tree.path} have {len(index.classes):,} classes, and the limit is {IGNORED}."
            )
        return replace(index, masks=choice)


def _pairs(tree: Folder, masks: list[str], images: Images) -> list[_Pair]:
    def named_alike(mask: Path) -> str | None:
        split = split_of_path(mask, tree.path)
        return next(filter(None, (images.find(stem, mask, split) for stem in mask_search.image_names(mask.name))), None)

    found = {mask: named_alike(mask) for mask in map(Path, masks)}
    if not any(found.values()):  # Both may have endings of their own, as 21_training.tif and 21_manual1.gif do.
        counts = Counter(starts := list(map(mask_search.without_last_word, images.paths)))
        by_start = {start: path for start, path in zip(starts, images.paths, strict=True) if counts[start] == 1}
        found = {mask: by_start.get(mask_search.without_last_word(mask.name)) for mask in found}
    lists = SplitLists(tree, "segmentation")
    pairs = (
        _Pair(str(image), mask, images.pair(mask, image, lists.splits(mask, Path(image or mask).stem)))
        for mask, image in found.items()
    )
    return [pair for pair in pairs if pair.splits]


def _samples(
    tree: Folder, pairs: list[_Pair], options: DataOptions, known: Legend | None
) -> tuple[list[Masked], Legend]:
    """`known` is a model's legend, which holds where the data has none."""
    contents = [_Content.from_json(*facts) for facts in remembered([str(pair.mask) for pair in pairs], "masks", _facts)]
    origin, legend = find_legend(tree) or ("the model", known)
    if known and legend is known and any(name != str(known.value_of(name)) for name in known.classes):
        note(f"{tree.path} has no {LEGEND}: taking its masks' values to mean what they did in training.")
    if legend and not legend.is_coloured and _numbers_were_shuffled(contents):
        raise InputError(
            f"The masks' palettes give one colour different numbers, yet {origin} names numbers. "
            f"Name the colours in {LEGEND}; if the numbers are right, save the masks as grey levels."
        )
    is_the_datas = legend is not known
    legend = _with_void(
        _with_blends(legend, contents) if legend else _deduced(tree.path, contents), contents, is_the_datas
    )
    left_out = options.ignored_among(
        {*legend.classes, *(str(value) for value, name in legend.meanings if name is None)}
    )
    legend = Legend(tuple((value, None if name in left_out else name) for value, name in legend.meanings))
    meanings: dict[Value | None, str | None] = dict(legend.meanings)
    photos = list(map(_photo, pairs, contents, read_headers([pair.image for pair in pairs])))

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
        facts: dict[str, Any] = {"annotation": str(mask), "shape": photo.shape, "present": present, "orientation": turn}
        samples += [Masked(image, "", split, content=content.checksum, **facts) for split in splits]
    return samples, legend


def _facts(path: str) -> list[Any]:
    """A mask's `_Content`, as the cache keeps it."""
    mask = read_mask(path)
    edges = edge_counts(mask.codes)
    tones = [[*tone, mask.counts[code], edges.get(code, 0)] for code, tone in mask.tones.items()]
    checksum = zlib.crc32(mask.codes.data, zlib.crc32(ascii(sorted(mask.tones.items())).encode()))
    return [mask.codes.shape, tones, mask.has_palette, checksum]


def _photo(pair: _Pair, content: _Content, header: Header | None) -> Photo:
    (image, mask, _), mask_shape = pair, content.shape
    if not header:
        return Photo(image, (1, 1), 1, True, True)  # The cache will name it, and leave it out.
    (height, width), orientation = header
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


def _tally(contents: list[_Content], is_coloured: bool) -> tuple[Counter[Value], set[Value]]:
    """Each value's pixels over all masks, and the values that mostly form thin lines or specks."""
    counts: Counter[Value] = Counter()
    edges: Counter[Value] = Counter()
    for content in contents:
        for tone, count in content.tones.items():
            value = (tone.colour or _BLACK) if is_coloured else tone.number or 0
            counts[value] += count
            edges[value] += content.edges[tone]
    return counts, {value for value, count in counts.items() if edges[value] > _THIN * count}


def _with_blends(legend: Legend, contents: list[_Content]) -> Legend:
    """In blurred two-tone masks, a value that the legend lacks means what the nearer of the two tones does."""
    meanings = dict(legend.meanings)
    nearest = nearest_tones(*_tally(contents, legend.is_coloured))
    blends = ((value, meanings[main]) for value, main in nearest.items() if value not in meanings and main in meanings)
    return Legend((*legend.meanings, *blends))


def _deduced(root: Path, contents: list[_Content]) -> Legend:
    """Without a legend each value is a class, named after itself."""
    is_coloured = any(tone.number is None for each in contents for tone in each.tones) or _palettes_disagree(contents)
    values, thin = _tally(contents, is_coloured)
    if nearest := nearest_tones(values, thin):
        dark, light = sorted(values.keys() - nearest.keys())
        note(f"The masks were blurred or compressed: reading their {len(values):,} values as {dark} or {light}.")
        return _with_blends(Legend(((dark, str(dark)), (light, str(light)))), contents)
    specks = {value for value, count in values.items() if count < _SHARE_OF_A_SPECK * values.total()}
    are_numbered = not is_coloured and max(values.keys() - {IGNORED}, default=0) < 2 * len(values)  # type: ignore[operator]
    is_blurred = _MAX_THIN < len(thin) < len(values) < 2 * len(thin) and not are_numbered
    if len(specks) > _MAX_SPECKS or is_blurred:
        raise InputError(
            f"The masks in {root} have {len(values):,} values, many on very few pixels, as smoothed edges have. "
            f"Save them without smoothing; if these are classes, list them in a {LEGEND}."
        )
    if values.keys() == {0, 1, IGNORED} and not any(
        {1, IGNORED} <= {tone.number for tone in each.tones} for each in contents
    ):
        raise InputError(
            f"Some masks in {root} hold 1 and others {IGNORED}, which may be the same class or pixels to ignore. "
            f'Say which in a {LEGEND}: {{"background": 0, "object": [1, {IGNORED}]}} or ["background", "object"].'
        )
    has_void = IGNORED in values and not _are_shades(values)
    if has_void:
        note(
            f"Ignoring the {values[IGNORED] / values.total():.1%} of the masks' pixels that are {IGNORED}. "
            f"If that is a class, name the classes in a {LEGEND}."
        )
    classes = [value for value in sorted(values) if not (has_void and value == IGNORED)]
    return Legend(tuple((value, str(value)) for value in classes or [0]))


def _are_shades(values: Iterable[Any]) -> bool:
    """Whether the numbers were chosen to be seen, as 0, 128 and 255 are, and not counted up from 0."""
    *others, white = numbers = sorted(values)
    gaps = [high - low for low, high in pairwise(numbers)]
    return white == IGNORED and (not any(others) or (others[-1] >= _DARKEST_SHADE and min(gaps) >= _GAP_OF_SHADES))


def _palettes_disagree(contents: list[_Content]) -> bool:
    """Programs that shrink PNG files give some or all their own palette, whose indices then mean nothing."""
    indexed = {tone for content in contents if content.has_palette for tone in content.tones}
    greys = {tone.colour: tone.number for content in contents if not content.has_palette for tone in content.tones}
    return len({tone.number for tone in indexed}) < len(indexed) or any(
        greys.get(tone.colour) not in (None, 0, tone.number) for tone in indexed
    )


def _numbers_were_shuffled(contents: list[_Content]) -> bool:
    """Palettes that merely paint the same numbers in new colours are harmless."""
    tones = {tone for content in contents for tone in content.tones if tone.colour}
    return len({tone.colour for tone in tones}) < len(tones) and _palettes_disagree(contents)


def _with_void(legend: Legend, contents: list[_Content], is_the_datas: bool) -> Legend:
    """The number 255 marks pixels to ignore, unless it is a class. Beside only 0 it is one, and needs a name."""
    if {tone.number for content in contents for tone in content.tones} == {0, IGNORED}:
        return legend if is_the_datas else Legend(tuple(pair for pair in legend.meanings if pair != (IGNORED, None)))
    is_open = not legend.is_coloured and IGNORED not in dict(legend.meanings)
    return Legend((*legend.meanings, (IGNORED, None))) if is_open else legend
