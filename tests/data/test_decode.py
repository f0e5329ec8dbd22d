import io
import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageFile

from trickbag.data.decode import Unreadable, decode, upright_size
from trickbag.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

NOISE = np.random.default_rng(0).integers(0, 256, (24, 32, 3), dtype=np.uint8)
BLOCKS = NOISE[:2, :3, :1].repeat(16, 0).repeat(16, 1).repeat(3, 2)  # grey squares survive lossy formats
TWELVE_BITS = np.array([[[1365, 0, 4095], [2730, 273, 819]]])
TWELVE_AS_EIGHT = [[[85, 0, 255], [170, 17, 51]]]


@pytest.fixture
def file(tmp_path):
    """Write bytes, or an image in some format, always under the name of a JPEG."""

    def write(content, kind="PNG", **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.jpg"
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            image = Image.fromarray(content) if isinstance(content, np.ndarray) else content
            image.save(path, kind, **options)
        return str(path)

    return write


def pixels(source, **options):
    image = decode(source, **options).image
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags.tobytes()


def png(size, depth, colour_type, rows, clear=b""):
    """Pillow cannot write 16-bit colour or 4-bit grey."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0),
        *([b"tRNS" + clear] if clear else []),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def png16(values, clear=b""):
    height, width, channels = values.shape
    rows = [row.astype(">u2").tobytes() for row in values]
    return png((width, height), 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], rows, clear)


def tiff(values, dtype, deflate=False, extra_tags=()):
    order, (height, width, channels), dtype = dtype[0], values.shape, np.dtype(dtype)
    strip = values.astype(dtype).tobytes()
    strip = zlib.compress(strip) if deflate else strip
    tags = {256: width, 257: height, 258: dtype.itemsize * 8, 259: 8 if deflate else 1, 273: 8, 277: channels}
    tags |= {262: 1 if channels == 1 else 2, 278: height, 279: len(strip), 339: " uif".index(dtype.kind)}
    tags |= dict(extra_tags)
    entries = b"".join(struct.pack(order + "HHIH2x", tag, 3, 1, tags[tag]) for tag in sorted(tags))
    header = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + len(strip))
    return header + strip + struct.pack(order + "H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "HEIF", "AVIF"])
def test_formats_are_known_by_content(file, kind):
    path = file(BLOCKS, kind, quality=95) if kind != "TIFF" else file(BLOCKS, kind)
    assert np.abs(pixels(path) - BLOCKS).mean() < 2
    assert upright_size(path) == (32, 48)
    assert decode(path).levels is None


# How a camera stores the upright picture under each EXIF orientation.
STORED = {
    1: BLOCKS,
    2: BLOCKS[:, ::-1],
    3: BLOCKS[::-1, ::-1],
    4: BLOCKS[::-1],
    5: BLOCKS.swapaxes(0, 1),
    6: np.rot90(BLOCKS),
    7: BLOCKS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(BLOCKS, -1),
}


@pytest.mark.parametrize(
    ("kind", "orientation"),
    [*(("JPEG", n) for n in STORED), *((kind, 6) for kind in ("PNG", "WEBP", "TIFF", "HEIF", "AVIF"))],
)
def test_images_are_turned_upright_once(file, kind, orientation):
    path = file(STORED[orientation], kind, exif=exif(orientation))
    assert upright_size(path) == (32, 48)
    with Image.open(path) as unloaded, Image.open(path) as loaded:
        loaded.load()
        for source in (path, unloaded, loaded, decode(path).image):
            assert np.abs(pixels(source) - BLOCKS).mean() < 4


def test_deep_images_are_turned_too(file):
    upright = BLOCKS[..., 0].astype(np.uint16) * 257
    for kind in ("PNG", "TIFF"):
        assert (pixels(file(np.rot90(upright), kind, exif=exif(6)), levels=(0, 65535)) == BLOCKS).all()
    turned = tiff(np.rot90(TWELVE_BITS), "<u2", extra_tags={274: 6})
    assert pixels(file(turned)).tolist() == TWELVE_AS_EIGHT


def test_damaged_exif_is_passed_over_quietly(file):
    for damaged in (exif(6)[:-12], b"Exif\0\0nonsense"):
        assert pixels(file(BLOCKS, "JPEG", exif=damaged)).shape == BLOCKS.shape


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "expected"),
    [
        ("CMYK", (0, 255, 255, 0), "JPEG", [255, 0, 0]),
        ("CMYK", (255, 0, 0, 0), "TIFF", [0, 255, 255]),
        ("L", 90, "PNG", [90, 90, 90]),
        ("1", 1, "TIFF", [255, 255, 255]),
        ("P", (10, 20, 30), "GIF", [10, 20, 30]),
        ("RGBA", (0, 0, 0, 0), "PNG", [255, 255, 255]),
        ("RGBA", (0, 0, 255, 51), "PNG", [204, 204, 255]),
        ("LA", (0, 204), "PNG", [51, 51, 51]),
    ],
)
def test_colour_modes(file, mode, colour, kind, expected):
    assert pixels(file(Image.new(mode, (8, 8), colour), kind))[0, 0].tolist() == expected


def test_colours_marked_clear_become_white(file):
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([0, 0, 0, 0, 0, 0])
    for path in (
        file(palette, transparency=b"\x00\xff"),
        file(np.array([[[9, 9, 9], [0, 0, 0]]], np.uint8), transparency=(9, 9, 9)),
        file(png((2, 1), 4, 0, [b"\x30"], clear=b"\0\3")),
        file(png16(np.array([[[300], [0]]]), clear=struct.pack(">H", 300))),
        file(png16(np.array([[[0, 0, 1], [0, 0, 0]]]), clear=struct.pack(">3H", 0, 0, 1))),
    ):
        assert pixels(path).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("form", ["png", "<u2", ">u2", "<u2 deflate", ">u2 deflate", "array", "pil"])
def test_twelve_bits_in_sixteen_are_neither_clipped_nor_crushed(file, form, channels):
    colours = 1 if channels < 3 else 3
    values, expected = TWELVE_BITS[..., :colours], np.array(TWELVE_AS_EIGHT)[..., :colours]
    if channels in (2, 4):
        values = np.dstack([values, [[65535, 0]]])
        expected[0, 1] = 255
    if form == "pil":
        source = Image.open(io.BytesIO(png16(values)))
    elif form == "png" or channels == 2:  # only PNG has 16-bit grey with alpha
        source = file(png16(values))
    elif form == "array":
        source = values.astype(np.uint16)
    else:
        source = file(tiff(values, form[:3], "deflate" in form, {338: 2} if channels == 4 else {}))
    assert (pixels(source) == expected).all()
    assert decode(source).levels == (0, 4095)


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize(
    ("dtype", "values", "levels", "expected"),
    [
        ("<u2", [0, 13107, 65535], (0, 65535), [0, 51, 255]),
        ("<u2", [0, 3, 100], (0, 255), [0, 3, 100]),
        (">i2", [-1024, 0, 4095], (-1024, 4095), [0, 51, 255]),
        ("<i4", [0, 209715, 2**20 - 1], (0, 2**20 - 1), [0, 51, 255]),
        ("<f4", [0, 0.2, 1.00001], (0, 1), [0, 51, 255]),
        (">f4", [-1, -0.6, 1], (-1, 1), [0, 51, 255]),
        ("<f4", [0, 51, 200], (0, 255), [0, 51, 200]),
        ("<f4", [np.nan, 0.2, np.inf], (0, 1), [0, 51, 255]),
        ("<f4", [-3.4e38, 0.2, 1], (0, 1), [0, 51, 255]),
    ],
)
def test_levels_fit_the_values(file, dtype, values, levels, expected, deflate):
    path = file(tiff(np.reshape(values, (1, 3, 1)), dtype, deflate))
    assert decode(path).levels == levels
    assert pixels(path)[0, :, 0].tolist() == expected


def test_given_levels_keep_a_dark_image_dark(file):
    path = file(np.array([[273]], np.uint16))
    own, shared = decode(path), decode(path, levels=(0, 4095))
    assert shared.image.getpixel((0, 0)) == (17, 17, 17)
    assert (shared.levels, shared.digest) == ((0, 511), own.digest)
    assert (pixels(NOISE, levels=(0, 4095)) == NOISE).all()


def test_digests_follow_the_picture(file):
    same = [file(NOISE), file(NOISE, "BMP"), NOISE, Image.fromarray(NOISE).convert("RGBA")]
    (digest,) = {decode(source).digest for source in same}
    assert len(digest) == 16
    assert digest not in {decode(other).digest for other in (NOISE.reshape(32, 24, 3), NOISE ^ 1)}
    assert decode(file(png16(TWELVE_BITS))).digest == decode(file(tiff(TWELVE_BITS, "<u2"))).digest


def test_only_large_jpegs_are_drafted(file):
    large = file(Image.new("RGB", (1600, 800)), "JPEG", exif=exif(6))
    assert decode(large, at_least=200).image.size == (200, 400)
    assert decode(large, at_least=201).image.size == (400, 800)
    assert decode(large, at_least=200).digest == decode(large).digest
    assert decode(file(Image.new("RGB", (1000, 1000)), "JPEG"), at_least=100).image.size == (1000, 1000)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "HEIF", "AVIF"])
def test_files_cut_short_are_named(file, monkeypatch, kind):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as other libraries leave it
    buffer = io.BytesIO()
    Image.fromarray(NOISE).save(buffer, kind)
    path = file(buffer.getvalue()[:-100])
    with pytest.raises(Unreadable, match=path):
        decode(path)
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "damaged"),
        (png((100_000, 100_000), 8, 0, []), "pixels"),
        (png((13_360, 13_360), 8, 0, []), "pixels"),
    ],
    ids=["empty", "html", "huge", "warned"],
)
def test_unreadable_files_give_the_cause(file, content, cause):
    path = file(content)
    with pytest.raises(Unreadable, match=f"{path}: .*{cause}"):
        decode(path)
    assert upright_size(path) is None


def test_planar_sixteen_bit_colour_is_refused_not_misread(file):
    with pytest.raises(Unreadable, match="separate planes"):
        decode(file(tiff(TWELVE_BITS, "<u2", extra_tags={284: 2})))


def test_arrays():
    grey = NOISE[..., :1]
    assert (pixels(grey) == grey).all()
    assert (pixels(grey[..., 0]) == grey).all()
    assert (pixels(NOISE[..., ::-1] / 255) == NOISE[..., ::-1]).all()
    assert (pixels(np.zeros((2, 2, 4), np.float16)) == 255).all()
    for bad in (NOISE.transpose(2, 0, 1), NOISE[None], NOISE[:0], NOISE.astype(np.int64), NOISE > 0, [[0]]):
        with pytest.raises(InputError, match=r"shape|uint8|not list"):
            decode(bad)


def test_pil_inputs_are_left_alone(file):
    with Image.open(file(STORED[6], "JPEG", exif=exif(6))) as image:
        assert decode(image).image.size == (48, 32)
        assert (image.size, image.getexif()[274], "exif" in image.info) == ((32, 48), 6, True)
    plain = Image.fromarray(NOISE)
    assert decode(plain).image is not plain


def test_threads_agree_and_leave_the_warning_filters_alone(file):
    paths = [file(NOISE ^ n, "JPEG", exif=exif(6)[:-12]) for n in range(8)] * 20
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        assert [d.digest for d in pool.map(decode, paths)] == [decode(path).digest for path in paths]
    assert warnings.filters == filters


def test_small_bright_spots_keep_their_brightness():
    sky = np.random.default_rng(0).integers(100, size=(200, 200)).astype(np.uint16)
    sky[50:53, 50:53] = 3000
    assert decode(sky).levels == (0, 4095)


@pytest.mark.parametrize(
    ("values", "fill", "levels"),
    [(np.arange(1600, dtype=np.uint16), 65520, (0, 2047)), (np.linspace(0, 1, 1600, dtype=np.float32), -99, (0, 1))],
)
def test_a_patch_of_a_fill_value_does_not_set_the_range(file, values, fill, levels):
    pixels = values.reshape(40, 40).copy()
    pixels[:2, :2] = fill
    assert decode(file(pixels, "TIFF")).levels == levels


@pytest.mark.parametrize(("peak", "white"), [(255.0, 255), (30.5, 255), (2.5, 255), (0.4, 1), (1.1, 1)])
def test_a_dark_float_array_stays_dark(peak, white):
    ramp = np.linspace(0, peak, 64).reshape(8, 8)
    assert np.abs(pixels(ramp)[..., 0] - (ramp * 255 / white).clip(0, 255)).max() <= 0.501


def test_a_float_array_of_only_0_and_1_is_refused():
    with pytest.raises(InputError, match="uint8"):
        decode(np.eye(4))
