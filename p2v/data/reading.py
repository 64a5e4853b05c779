"""The one path from a file to clean clouds, shared by every command."""

import dataclasses
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from p2v.data import arrays, formats
from p2v.data.cloud import TO_Y_UP, Cloud, Geometry, as_published, clean
from p2v.data.pickles import read_pickle
from p2v.data.text import NoTable, read_text
from p2v.errors import MissingExtra, P2VError, first_line

TEXT_SUFFIXES = (".xyz", ".pts", ".asc", ".txt", ".csv", ".tsv")
SUFFIXES = (*arrays.SUFFIXES, *TEXT_SUFFIXES, *formats.READERS)
_PAPERWORK = re.compile(r"read[ _-]?me.*|licen[cs]e|copying|change(log|s)|notes?|requirements", re.IGNORECASE)
STACK_BYTES = 1 << 24  # larger stacks are read a range of rows at a time


@dataclass(frozen=True)
class Item:
    """A file, or some rows of one, with what its place says about it."""

    path: Path
    name: str
    split: str | None = None
    label: str | None = None
    rows: tuple[int, int] | None = None
    optional: bool = False  # text that may well be a list or a note


@dataclass(frozen=True)
class Options:
    up: str | None
    pool: int
    labels: str | None = None  # the column or property with a label per point
    with_labels: bool = False  # keep labels per point, and with them every point
    published: bool = False

    def __post_init__(self) -> None:
        if self.up is not None and self.up not in TO_Y_UP:
            raise P2VError(f"The up axis is x, y or z, not {self.up}.")


@dataclass
class Shape:
    name: str
    split: str | None
    label: str | int | None
    geometry: Geometry | None = None
    cloud: Cloud | None = None
    problem: str = ""


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name == "__MACOSX"


def walk(folder: Path) -> list[Path]:
    """Every file below a folder, in a fixed order. Links are followed, but not in circles."""
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_raise):
        real = os.path.realpath(parent)
        folders[:] = [] if real in seen else sorted(name for name in folders if not is_clutter(name))
        if real not in seen:
            base = Path(parent)
            files += [base / name for name in sorted(names) if not is_clutter(name)]
        seen.add(real)
    return files


def _raise(error: OSError) -> None:
    raise error


def holds_shapes(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in (".txt", ".csv"):
        return not _PAPERWORK.fullmatch(path.stem)
    return suffix in SUFFIXES and not (suffix == ".npz" and arrays.is_collection(path))


def likely_notes(files: list[Path], in_folder: list[bool]) -> list[bool]:
    """Among other formats, or above the class folders, text is usually a list or a note."""
    text = [path.suffix.lower() in (".txt", ".csv") for path in files]
    beside_shapes = not all(text) or any(in_folder)
    return [beside_shapes and is_text and not inside for is_text, inside in zip(text, in_folder)]


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0  # reading it will say why


def in_ranges(item: Item) -> list[Item]:
    """A large stack as several items, so that memory stays bounded and all cores have work."""
    if item.path.suffix.lower() not in (".npy", ".h5", ".hdf5") or size_of(item.path) < STACK_BYTES:
        return [item]
    try:
        count = arrays.stack_size(item.path)
    except Exception:
        return [item]  # reading it will say why
    step = max(1, count * STACK_BYTES // size_of(item.path))
    return [dataclasses.replace(item, rows=(start, start + step)) for start in range(0, count, step)] or [item]


def read(item: Item, options: Options) -> list[Shape]:
    """The item's shapes, each with a clean cloud or a problem."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            shapes = list(_shapes(item, options))
    except MissingExtra:
        raise
    except Exception as error:  # each library fails on a damaged file in its own way
        if isinstance(error, NoTable) and item.optional:
            return []
        return [Shape(item.name, item.split, item.label, problem=_reason(error, item.path))]
    return [cleaned(shape, options) for shape in shapes]


def cleaned(shape: Shape, options: Options) -> Shape:
    geometry = shape.geometry
    assert geometry is not None
    if not options.with_labels:
        geometry = dataclasses.replace(geometry, labels=None)
    try:
        if options.published and geometry.faces is None:
            shape.cloud = as_published(geometry, options.pool)
        else:
            shape.cloud = clean(geometry, options.up, options.pool, keep_all=geometry.labels is not None)
    except P2VError as error:
        shape.problem = str(error)
    return shape


def _shapes(item: Item, options: Options) -> Iterator[Shape]:
    path, suffix = item.path, item.path.suffix.lower()
    if not path.stat().st_size:
        raise P2VError("is empty")
    if suffix in arrays.SUFFIXES:
        for row, geometry, label in arrays.read_arrays(path, options.labels, slice(*item.rows or [None])):
            label = label.decode(errors="replace") if isinstance(label, bytes) else label
            name = item.name if row is None else f"{item.name}[{row}]"
            by_folder = label is None or (row is None and item.label)  # a stack's folder may be only a batch
            yield Shape(name, item.split, item.label if by_folder else label, geometry)
    elif suffix in (".pkl", ".dat") and options.published:
        for row, (points, label, side) in enumerate(read_pickle(path)):
            split = f"{item.split}_{side}" if side else item.split
            yield Shape(f"{item.name}[{row}]", split, label, Geometry(points))
    elif suffix in SUFFIXES:
        yield Shape(item.name, item.split, item.label, formats.READERS.get(suffix, read_text)(path, options.labels))
    else:
        raise P2VError(f"is not a format that p2v reads; save it as one of {' '.join(SUFFIXES)}")


def _reason(error: Exception, path: Path) -> str:
    if isinstance(error, P2VError):
        return str(error)
    if isinstance(error, OSError) and error.errno and path.suffix.lower() not in (".h5", ".hdf5"):
        return f"cannot be opened: {error.strerror}"
    if isinstance(error, MemoryError):
        return "is too large for this machine's memory; split or thin it"
    if "pickle" in str(error) or "Python objects" in str(error):
        return "holds pickled objects, which p2v never runs, or is not a NumPy file; save a plain array"
    return f"is damaged or is not {path.suffix[1:].upper()} ({first_line(error)}); export it again"
