"""The table of readers, and the way from the path that a user gives to an index of labelled images."""

import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from ...console import note
from ...errors import InputError, some_of
from ..annotations.legend import Legend
from ..demo import demo_folder
from ..index import DataOptions, Index, Sample, SplitName, check_class_count, loosely, split_named
from ..scan import is_folder
from ..tables.groups import with_groups
from .base import METADATA, DataPath, Reader
from .coco import Coco
from .folders import ClassFolders
from .masks import MaskFolders
from .table import TABLE_EXTENSIONS, CsvFile, refuse_geometry
from .voc import PascalVoc

DEMO = "demo"
# The last one takes any folder that no other reader claims.
READERS: list[Reader] = [CsvFile(), PascalVoc(), Coco(), MaskFolders(), ClassFolders()]

_MAX_TABLES = 50  # More are one for each image, and name no groups.
_NAMES_THAT_SAY_NOTHING = ("labels", "annotations", "data", "index")


def read_index(data: str | os.PathLike, options: DataOptions | None = None, legend: Legend | None = None) -> Index:
    """Without a task among the `options`, the layout decides. `legend` says what masks mean where the data does not."""
    found = DataPath(_demo() if data == DEMO else _absolute(data), options or DataOptions(), legend)
    reader = _choose_reader(found)
    name = DEMO if data == DEMO else _name_for(found.path, found.path.stem if found.path.is_file() else found.path.name)
    index = replace(reader.read(found), name=name, task=reader.task, layout=reader.layout)
    if found.options.masks and not index.masks:
        raise InputError(f"--masks cannot apply: {found.path} is read as {reader.layout}.")
    check_class_count(len(index.classes), found.path)
    _check_spellings(found.path, index.samples, found.options)
    tables = [found.path] if isinstance(reader, CsvFile) else found.tree.files_ending(*TABLE_EXTENSIONS)
    return with_groups(index, tables if len(tables) <= _MAX_TABLES else [], found.options.group_column)


def _choose_reader(data: DataPath) -> Reader:
    """The one reader that claims the data. If none does, the task's last reader tries, and says what is missing."""
    readers = [reader for reader in READERS if data.options.task in (None, reader.task)]
    claims = [reader for reader in readers if reader is not READERS[-1] and reader.matches(data)]
    if len(claims) > 1:
        tasks = " or ".join(dict.fromkeys(f"--task {reader.task}" for reader in claims))
        fix = f"Choose with {tasks}." if claims[0].task != claims[1].task else "Keep one of them."
        raise InputError(f"{data.path} has both {claims[0].layout} and {claims[1].layout}. {fix}")
    if not claims and not (readers and data.path.is_dir()):
        refuse_geometry(data.path)
        raise InputError(
            f"{data.path} is neither a folder nor a CSV file of labels for this task. For boxes or masks, give the "
            'folder with them and the images; unpack an archive first, and save a spreadsheet as "CSV UTF-8".'
        )
    return claims[0] if claims else readers[-1]


def _demo() -> Path:
    if Path(DEMO).exists():
        note(f"Using trickbag's own demo data. For the folder here, write ./{DEMO}.")
    return demo_folder()


def _absolute(data: str | os.PathLike) -> Path:
    is_file, path = not is_folder(data), Path(data).expanduser().absolute()
    # The last part stays unresolved: a link gives the data its name, and a CSV the base of its paths.
    path = path.resolve() if path.name == ".." else path.parent.resolve() / path.name
    return path.parent if is_file and path.name.lower() == METADATA else path


def _name_for(path: Path, name: str) -> str:
    """`flowers/train` and `flowers/labels.csv` are better known by their parent."""
    if split_named(name) or (loosely(name) in _NAMES_THAT_SAY_NOTHING and path.is_file()):
        name = path.parent.name
    return name or "data"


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
