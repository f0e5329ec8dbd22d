"""From the path that a user gives to an index of labelled images."""

import os
import re
import stat
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from ..console import note
from ..errors import InputError, did_you_mean, some_of
from .annotations import Legend, Sources, read_annotated, recognise, without_masks
from .folders import METADATA, read_folder
from .groups import with_groups
from .index import Index, Sample, SplitName, check_class_count, loosely, split_named
from .options import DataOptions
from .scan import FORMAT_NAMES, scan
from .table import TABLE_EXTENSIONS, read_table, refuse_geometry

DEMO = "demo"
_MAX_TABLES = 50  # More are one for each image, and name no groups.

_NAMES_THAT_SAY_NOTHING = ("labels", "annotations", "data", "index")


def read_index(data: str | os.PathLike, options: DataOptions = DataOptions(), legend: Legend | None = None) -> Index:  # noqa: B008
    """Describe class folders, `metadata.csv` folders, a CSV, boxes, masks or the demo; refuse what is ambiguous.

    Without a task among the `options`, the layout decides. `legend` says what masks mean where the data does not.
    """
    if data == DEMO:
        from .demo import demo_folder  # imports NumPy and Pillow

        if Path(DEMO).exists():
            note(f"Using trickbag's own demo data. For the folder here, write ./{DEMO}.")
        return _folder_index(demo_folder(), DEMO, options)

    names_a_folder = is_folder(data)
    path = Path(data).expanduser().absolute()
    # The last part stays unresolved: a link gives the data its name, and a CSV the base of its paths.
    path = path.resolve() if path.name == ".." else path.parent.resolve() / path.name
    if names_a_folder:
        return _folder_index(path, _name_for(path, path.name), options, legend)
    is_dense = options.task not in (None, "classify") or options.masks
    if is_dense or path.suffix.lower() in (".json", ".xml"):
        refuse_geometry(path)
        raise InputError(f"{os.fspath(data)} is a file. For boxes or masks, give the folder with them and the images.")
    if path.name.lower() == METADATA:
        return _folder_index(path.parent, _name_for(path.parent, path.parent.name), options)
    if path.suffix.lower() not in (*TABLE_EXTENSIONS, ".txt"):
        raise InputError(
            f"{os.fspath(data)} is neither a folder nor a CSV file. Give a folder with one sub-folder per "
            'class; unpack an archive first, and save a spreadsheet as "CSV UTF-8".'
        )
    index = _index(path, None, _name_for(path, path.stem), read_table(path, options), [], options)
    return with_groups(index, [path], options.group_column)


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


def _name_for(path: Path, name: str) -> str:
    """`flowers/train` and `flowers/labels.csv` are better known by their parent."""
    if split_named(name) or (loosely(name) in _NAMES_THAT_SAY_NOTHING and path.is_file()):
        name = path.parent.name
    return name or "data"


def _folder_index(path: Path, name: str, options: DataOptions, legend: Legend | None = None) -> Index:
    tree = scan(path)
    sources = Sources(tree, options)
    task = options.task or ("segment" if options.masks else recognise(sources))
    if options.masks and task != "segment":
        raise InputError(f"--masks cannot apply: the task is to {task}.")
    if task != "classify":
        index: Index = read_annotated(sources, name, task, legend)
        _check_spellings(path, index.samples, options)
    else:
        samples = without_masks(read_folder(tree, options), sources.masks, is_asked_for=bool(options.task))
        others = tree.all_other_files()
        used = {sample.path for sample in samples} if others else set()
        ignored = [file for file in others if file.name.lower() != METADATA and str(file) not in used]
        index = _index(path, path, name, samples, ignored, options)
    tables = tree.files_ending(*TABLE_EXTENSIONS)
    return with_groups(index, tables if len(tables) <= _MAX_TABLES else [], options.group_column)


def _index(
    source: Path, root: Path | None, name: str, samples: list[Sample], ignored: list[Path], options: DataOptions
) -> Index:
    left_out = options.ignored_among({sample.label for sample in samples})
    samples = [sample for sample in samples if sample.label not in left_out]
    if not samples:
        raise InputError(f"{source} has no labelled images. Give each image a label.")
    classes = sorted({sample.label for sample in samples})
    check_class_count(len(classes), source)
    _check_spellings(source, samples, options)
    folders = [root] if root else sorted(map(Path, {sample.path.rpartition(os.sep)[0] + os.sep for sample in samples}))
    root = root or Path(os.path.commonpath(folders))
    # A table's images may lie all over the machine, and not everything between them is data.
    is_scattered = len(root.parts) <= 2 or Path.home().is_relative_to(root)
    extensions = Counter(file.suffix.lower() or "(no extension)" for file in ignored)
    return Index(root, name, samples, classes, dict(extensions), scattered=tuple(folders) if is_scattered else ())


def _check_spellings(source: Path, samples: list[Sample], options: DataOptions) -> None:
    """`Cat` beside `cat` is a slip, unless the task is given. `A` beside `a` may be meant."""
    spellings: dict[str, dict[SplitName | None, set[str]]] = defaultdict(lambda: defaultdict(set))
    for label, split in {(label, sample.split) for sample in samples for label in sample.labels}:
        spellings[_gist(label)][split].add(label)
    alike = []
    for _, by_split in sorted(spellings.items()):
        names = set().union(*by_split.values())
        if len(names) == 1:
            continue
        listed = " and ".join(repr(name) for name in sorted(names))
        if names not in by_split.values():
            raise InputError(
                f"The splits of {source} spell a class differently: {listed}. Use one spelling in all splits."
            )
        if not options.task and not all(len(name) == 1 for name in names):
            raise InputError(
                f"{source} spells a class in several ways: {listed}. Use one spelling; "
                "if they are different classes, say so by giving --task."
            )
        alike.append(listed)
    if alike:
        note(f"These names look alike, but are read as separate classes: {some_of(alike)}.")


def _gist(label: str) -> str:
    """Spreadsheets write 7 as 7.0 and 007 as 7; people write "Hot dog." and "hot_dog"."""
    plain = loosely(unicodedata.normalize("NFKC", label))
    number = re.fullmatch(r"0*(\d+)(\.0+)?", plain)
    return number[1] if number else re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", plain).removesuffix(".")
