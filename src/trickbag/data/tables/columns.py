"""What the names in a table's header stand for. They are compared without case, spaces or punctuation."""

import re
from collections.abc import Iterable

from .sheet import Sheet

# An earlier name wins over a later one.
PATH_NAMES = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagefile", "imagefilename"),
    *("fname", "image", "img", "imagename", "imgname", "photo", "picture", "imageid", "id", "name"),
)
LABEL_NAMES = ("labelname", "classname", "categoryname", "label", "class", "category", "target")
FALLBACK_LABEL_NAMES = ("species", "breed", "tag", "labelid", "classid", "categoryid")

# What Excel, in any language, Google Sheets, LibreOffice and pandas write in place of a value.
_ERROR_VALUE = re.compile(
    r"#(\w{1,2}/\w|NV|NA|NB|N\.A\.|PUUTTUU|SAKNAS|YOK|BRAK|HIÁNYZIK|N/A N/A"
    r"|GETTING_DATA|[^\W\d][\w/ .]*[!?]|[¡¿].+[!?])"
    r"|#{4,}|Err:\d{3}|<NA>",
    re.IGNORECASE,
)
# Each names a box or an outline if the header has all of its columns.
_GEOMETRY = (
    (
        ".*(xmin|minx|x1|left|x0|startx|xstart)",
        ".*(ymin|miny|y1|top|y0|starty|ystart)",
        ".*(xmax|maxx|x2|right|x1|width|endx|xend)|w",
    ),
    ("x(topleft|tl)|topleftx", "y(topleft|tl)|toplefty"),
    ("(b?box)?(x|cx|xc|xcent(er|re)|cent(er|re)x)", "(b?box)?(y|cy|yc|ycent(er|re)|cent(er|re)y)", "(b?box)?(w|width)"),
    ("b?box(es)?|boundingbox(es)?|encodedpixels|rle|rlemask|polygons?|segmentation|keypoints|regionshapeattributes",),
)


YES_OR_NO = dict.fromkeys(("1", "1.0", "true", "t", "yes", "y", "x", "wahr", "vrai", "ja"), True)
YES_OR_NO |= dict.fromkeys(("0", "0.0", "false", "f", "no", "n", "", "falsch", "faux", "nein"), False)


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def columns_named(header: list[str], names: Iterable[str]) -> list[int]:
    """The columns that have one of `names`, maybe in the plural or numbered, best name first."""
    cells = list(map(plain, header))
    patterns = [rf"{name.removesuffix('y')}(y|ies)" if name.endswith("y") else f"{name}(e?s)?" for name in names]
    return [at for pattern in patterns for at, cell in enumerate(cells) if re.fullmatch(rf"{pattern}\d*", cell)]


def geometry_columns(header: list[str]) -> list[str]:
    """Those that hold boxes, outlines or masks."""
    for patterns in _GEOMETRY:
        found = [[cell for cell in header if re.fullmatch(pattern, plain(cell))] for pattern in patterns]
        if all(found):
            return list(dict.fromkeys(cells[0] for cells in found))
    return []


def is_error_value(cell: str) -> bool:
    return bool(_ERROR_VALUE.fullmatch(cell))


def only_column(sheet: Sheet, names: tuple[str, ...]) -> int | None:
    """The column with the best of `names`, if any."""
    line, header = sheet.header
    best = next(iter(columns_named(header, names)), None)
    if best is not None and header.count(header[best]) > 1:
        raise sheet.error(line, f"the column {header[best]!r} occurs twice. Remove or rename one.")
    return best
