"""Walks a folder once and sorts its files into images, other files and junk."""

import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..console import note
from ..errors import InputError, did_you_mean, some_of
from .index import nfc

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff"),
    *(".bmp", ".gif", ".heic", ".heif", ".hif", ".avif"),
)
FORMAT_NAMES = "JPEG, PNG, WebP, TIFF, BMP, GIF, HEIC or AVIF"

# What operating systems and file servers leave behind, besides names that start with a dot.
_JUNK = frozenset(
    {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "lost+found"}
    | {"$recycle.bin", "system volume information"}
)


@dataclass(eq=False)
class Folder:
    path: Path
    images: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)  # `images` with links resolved: equal for two routes to one file.
    other_files: list[Path] = field(default_factory=list)
    broken_links: list[str] = field(default_factory=list)
    folders: list["Folder"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.path.name

    def walk(self) -> Iterator["Folder"]:
        yield self
        for folder in self.folders:
            yield from folder.walk()

    def all_images(self) -> list[str]:
        return [image for folder in self.walk() for image in folder.images]

    def all_other_files(self) -> list[Path]:
        return [file for folder in self.walk() for file in folder.other_files]

    def files_ending(self, *suffixes: str) -> list[Path]:
        return [file for file in self.all_other_files() if file.name.lower().endswith(suffixes)]

    def has_images(self) -> bool:
        return any(folder.images for folder in self.walk())

    def image_folders(self) -> list["Folder"]:
        """The sub-folders that hold an image at any depth."""
        return [folder for folder in self.folders if folder.has_images()]


def without_extension(name: str) -> str:
    return nfc(name.rpartition(".")[0] if name.lower().endswith(IMAGE_EXTENSIONS) else name)


def stem_of(path: str) -> str:
    """An image's name without its folders, in the slashes of any system, and without its extension."""
    return without_extension(path.replace("\\", "/").rpartition("/")[2])


def scan(path: str | Path) -> Folder:
    """Everything below `path` except junk, sorted by name. Links are followed, but never in a loop."""
    tree = _scan(os.fspath(path), (Path(path).resolve(),))
    if broken := [link for folder in tree.walk() for link in folder.broken_links]:
        note(f"Left out links that point nowhere: {some_of(broken)}.")
    return tree


def _scan(path: str, route: tuple[Path, ...]) -> Folder:
    """`route` holds the resolved folders from the top of the scan down to `path`."""
    try:
        with os.scandir(path) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"Cannot list the folder {path}: {error.strerror}. Check its permissions.") from None

    folder = Folder(Path(path))
    here = f"{route[-1]}{os.sep}"
    is_resolved = path == str(route[-1])
    for entry in entries:
        name = entry.name.lower()
        if name.startswith(".") or name in _JUNK:
            continue
        target = entry.path if is_resolved else here + entry.name  # One string serves as both, if it can.
        if entry.is_symlink():
            try:
                target = os.path.realpath(entry.path, strict=True)
            except OSError:
                folder.broken_links.append(entry.path)
                continue
        if entry.is_dir():
            if not any(visited.is_relative_to(target) for visited in route):
                folder.folders.append(_scan(entry.path, (*route, Path(target))))
        elif name.endswith(IMAGE_EXTENSIONS) and entry.is_file():
            folder.images.append(entry.path)
            folder.targets.append(target)
        else:
            folder.other_files.append(Path(entry.path))
    return folder


def find_images(paths: Iterable[str | os.PathLike]) -> list[str]:
    """The given files, and the images at any depth of the given folders, each once."""
    given = [os.fspath(path) for path in paths]
    found: list[str] = []
    for path in given:
        expanded = os.path.expanduser(path)  # noqa: PTH111 (Path would respell "./a.jpg")
        if not is_folder(path):
            found.append(expanded)
        elif images := scan(expanded).all_images():
            found.extend(images)
        else:
            raise InputError(f"{path} holds no images. Give files or folders of {FORMAT_NAMES} images.")
    if not found:
        raise InputError("No images were given. Name at least one file or folder.")
    return list(dict.fromkeys(found))


def is_folder(given: str | os.PathLike) -> bool:
    """Whether the path is a folder or a file; an error if it is neither."""
    text = os.fspath(given)
    if not text:
        raise InputError("The path is empty. Name a folder or a file.")
    try:
        return stat.S_ISDIR(Path(text).expanduser().stat().st_mode)
    except (FileNotFoundError, NotADirectoryError, RuntimeError):  # RuntimeError: an unknown ~user
        path = Path(text)
        parent = text.rstrip("/\\").removesuffix(path.name)
        suggestion = did_you_mean(path.name, (entry.name for entry in path.parent.glob("*")), parent)
        raise InputError(f"{text} does not exist.{suggestion or ' Check the path.'}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot open {text}: {getattr(error, 'strerror', error)}. Check the path.") from None
