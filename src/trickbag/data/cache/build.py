"""Decode once: images of any shapes, one after another in a memory-mapped file.

The cache only saves time. Whatever keeps the pixels out of it, they are streamed from their files instead.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean

import numpy as np
from filelock import FileLock, Timeout

from ...console import note, progress
from ...deadline import Deadline
from ..decode import Inaccessible, upright_size
from ..digests import Digests
from ..index import Location, evenly_spaced
from ..preprocess import Picture, Preprocess
from .catalog import BYTES_PER_IMAGE, Catalog
from .entries import BUILD_LOCK, CATALOG, PIXELS, Lease, entry_for
from .store import ImageStore, MappedPixels, Stream
from .writer import CacheWriter

_HEADERS_READ = 100


def cached(
    paths: Sequence[Location], preprocess: Preprocess, zoom: float | None, title: str, deadline: Deadline | None = None
) -> ImageStore:
    """The images' views, or with `zoom` their training sources: from the cache, through it, or streamed."""
    if not paths:
        return _store(Stream(paths, preprocess, zoom, Catalog.blank(0)))
    entry = entry_for(paths, preprocess, zoom)
    with ExitStack() as locks, CacheWriter() as writer:
        with writer.giving_up_on_failure():  # A cache that cannot be written may still hold the entry.
            writer.lease = Lease(entry)
            locks.enter_context(_turn_to_build(entry, deadline))

        catalog = Catalog.load(entry / CATALOG)
        if catalog and _has_recovered([paths[row] for row in catalog.inaccessible], preprocess):
            catalog = None
        mapped = _map(entry, catalog) if catalog else None
        if catalog is None or not (mapped or catalog.pixel_bytes == 0):
            pixel_bytes = catalog.pixel_bytes if catalog else _expected_bytes(paths, preprocess, zoom)
            writer.begin(pixel_bytes + (0 if catalog else len(paths) * BYTES_PER_IMAGE))
            catalog = _decode(paths, preprocess, zoom, writer, catalog, title, deadline)
            mapped = None if writer.obstacle else _map(entry, catalog)
            if not mapped and catalog.pixel_bytes:
                reason = writer.obstacle or "the cache's file cannot be mapped into memory"
                note(f"Streaming {len(paths):,} images from their files, which is slower, as {reason}.")
    return _store(Stream(paths, preprocess, zoom, catalog), mapped, writer.lease)


@contextmanager
def _turn_to_build(entry: Path, deadline: Deadline | None) -> Iterator[None]:
    """Of the processes that want one entry, the first builds it and the others find it built."""
    lock, seconds = FileLock(entry / BUILD_LOCK), 0
    while not lock.is_locked:
        try:
            lock.acquire(timeout=1)
        except Timeout:
            if (seconds := seconds + 1) == 3:
                note("Waiting for another process that is caching the same images.")
            if deadline:
                deadline.require(1, "waiting for another process to cache the images")
    try:
        yield
    finally:
        lock.release()


def _has_recovered(inaccessible: list[Location], preprocess: Preprocess) -> bool:
    return any(not isinstance(picture, Inaccessible) for picture in preprocess.read(inaccessible))


def _expected_bytes(paths: Sequence[Location], preprocess: Preprocess, zoom: float | None) -> int:
    if zoom is None:
        return len(paths) * 3 * math.prod(preprocess.size)
    originals = filter(None, map(upright_size, evenly_spaced(paths, _HEADERS_READ)))
    pixel_counts = [math.prod(preprocess.source_shape(shape, zoom)) for shape in originals]
    return round(len(paths) * 3 * fmean(pixel_counts or [0]))


def _decode(
    paths: Sequence[Location],
    preprocess: Preprocess,
    zoom: float | None,
    writer: CacheWriter,
    known: Catalog | None,
    title: str,
    deadline: Deadline | None,
) -> Catalog:
    """Decode every file into the cache. If the catalog is `known`, only for as long as the pixels can be kept."""
    if known and writer.obstacle:
        return known
    catalog = Catalog.blank(len(paths))
    with progress(title, deadline) as update:
        for row, picture in enumerate(preprocess.read(paths, zoom, with_thumbnail=True)):
            catalog.record(row, picture)
            if isinstance(picture, Picture):
                writer.add(picture.pixels)
            if known and writer.obstacle:
                return known
            if row % 16 == 0:
                update(row / len(paths))
    writer.finish(catalog)
    return catalog


def _map(entry: Path, catalog: Catalog) -> MappedPixels | None:
    return MappedPixels.open(entry / PIXELS, 3 * catalog.shapes.prod(1), catalog.checksums)


def _store(stream: Stream, mapped: MappedPixels | None = None, lease: Lease | None = None) -> ImageStore:
    catalog = stream.catalog
    lengths = catalog.shapes.prod(1)
    return ImageStore(
        pixels=mapped.array if mapped else None,
        starts=np.cumsum(lengths) - lengths,
        shapes=catalog.shapes,
        digests=Digests(catalog.digests),
        thumbnails=catalog.thumbnails,
        levels=catalog.levels,
        unreadable=catalog.unreadable,
        stream=stream,
        mapped=mapped,
        lease=lease,
    )
