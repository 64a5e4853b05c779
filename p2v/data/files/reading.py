"""The one path from a file to clean clouds, shared by every command."""

import bz2
import dataclasses
import gzip
import lzma
import stat
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from p2v.data.benchmarks.pickles import read_pickle
from p2v.data.files import arrays, meshes, ply, scans
from p2v.data.files.cleaning import Cloud, as_published, clean, usable_points
from p2v.data.files.content import Content, NoShape
from p2v.data.files.manifest import Entry, stamp
from p2v.data.files.options import FileOptions
from p2v.data.files.parts import find_parts
from p2v.data.files.text import read_text
from p2v.errors import MissingExtra, P2VError, first_line
from p2v.geometry.bodies import Body

READERS: dict[str, Callable[[Path, FileOptions], Content]] = {
    **dict.fromkeys((".xyz", ".pts", ".asc", ".txt", ".csv", ".tsv"), read_text),
    ".ply": ply.read_ply,
    ".off": meshes.read_off,
    ".obj": meshes.read_obj,
    ".stl": meshes.read_stl,
    ".glb": meshes.read_glb,
    **dict.fromkeys((".step", ".stp"), meshes.read_step),
    ".3mf": meshes.read_3mf,
    ".e57": scans.read_e57,
    ".pcd": scans.read_pcd,
    ".las": scans.read_las,
    ".laz": scans.read_las,
    ".bin": arrays.read_raw,
}
SUFFIXES = (*arrays.SUFFIXES, *READERS)
COMPRESSIONS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
STACK_BYTES = 1 << 24  # larger stacks are read a range of rows at a time


@dataclass
class Shape:
    """A clean cloud, or the problem that there is none."""

    name: str
    split: str | None = None
    label: str | int | None = None
    content: Content | None = None
    cloud: Cloud | None = None
    body: tuple[Body, np.ndarray] | None = None  # with its signature, where a search needs them
    path: Path | None = None
    problem: str = ""
    is_clutter: bool = False  # it was never meant as a shape, so nothing is incomplete without it

    def original_points(self) -> tuple[np.ndarray, np.ndarray]:
        """All of the file's points in the cloud's coordinates (N, 3), and which of them are usable."""
        assert self.content and self.cloud
        with np.errstate(all="ignore"):
            points = self.cloud.frame.to_cloud(self.content.points)
        return np.nan_to_num(points).clip(-1e3, 1e3), usable_points(self.content, Counter())


def format_of(path: Path) -> str:
    """The suffix that says how to read a file: `.xyz` for scan.XYZ.gz."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() or suffix if suffix in COMPRESSIONS else suffix


def in_ranges(entry: Entry) -> list[Entry]:
    """A large stack as several entries, so that memory stays bounded and all cores have work."""
    if entry.path.suffix.lower() not in (".npy", ".h5", ".hdf5") or (size := stamp(entry.path)[0]) < STACK_BYTES:
        return [entry]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            count = arrays.stack_size(entry.path)
    except Exception:
        return [entry]  # reading it will say why
    step = max(1, count * STACK_BYTES // size)
    return [dataclasses.replace(entry, rows=(start, start + step)) for start in range(0, count, step)] or [entry]


def read(entry: Entry, identify: bool = False) -> list[Shape]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            shapes = (dataclasses.replace(shape, path=entry.path) for shape in _shapes(entry))
            return [cleaned(shape, entry.options, entry.published, identify) for shape in shapes]
    except MissingExtra:
        raise
    except Exception as error:  # each library fails on a damaged file in its own way
        is_clutter = isinstance(error, NoShape) and bool(entry.among)
        return [Shape(entry.name, problem=_reason(error, entry.path), is_clutter=is_clutter)]


def cleaned(shape: Shape, options: FileOptions, published: bool = False, identify: bool = False) -> Shape:
    assert shape.content
    try:
        parts = find_parts(shape.content, options)
        as_it_is = published and options.up == "y" and shape.content.faces is None
        shape.cloud = (as_published if as_it_is else clean)(shape.content, parts, options, identify)
    except P2VError as error:
        shape.problem = str(error)
    return shape


def _shapes(entry: Entry) -> Iterator[Shape]:
    kind, status = format_of(entry.path), entry.path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise P2VError("is a pipe or a device; save its content to a file")
    if not status.st_size:
        raise P2VError("is empty")
    if kind in (".pkl", ".dat") and entry.published:
        for row, (points, number_of_class, side) in enumerate(read_pickle(entry.path)):
            split = f"{entry.split}_{side}" if side else entry.split
            yield Shape(f"{entry.name}[{row}]", split, number_of_class, Content(points[:, :3]))
        return
    if kind not in SUFFIXES:
        raise P2VError(f"is not a format that p2v reads; save it as one of {' '.join(SUFFIXES)}")
    with uncompressed(entry.path) as path:
        if kind in READERS:
            yield Shape(entry.name, entry.split, entry.label, _completed(READERS[kind](path, entry.options), entry))
            return
        if arrays.is_own_output(path):
            raise NoShape("was written by p2v; pass the shapes themselves")
        rows = slice(*entry.rows or [None])
        for number, content, label, side in arrays.read_arrays(path, entry.options, rows, _beside(entry)):
            if number is None:
                yield Shape(entry.name, entry.split, entry.label or label, _completed(content, entry))
            else:  # a stack's folder may be only a batch, so its own labels win
                label = entry.label if label is None else label
                yield Shape(f"{entry.name}[{number}]", side or entry.split, label, content)


@contextmanager
def uncompressed(path: Path) -> Iterator[Path]:
    if path.suffix.lower() not in COMPRESSIONS:
        yield path
        return
    limit = max(arrays.FREE_BYTES, arrays.MAX_EXPANSION * path.stat().st_size)
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, f"content{format_of(path)}")
        with COMPRESSIONS[path.suffix.lower()].open(path) as source, target.open("wb") as file:
            while block := source.read(1 << 22):
                if file.write(block) and file.tell() > limit:
                    raise P2VError(f"unpacks to over {arrays.MAX_EXPANSION} times its size; unpack it yourself")
        yield target


def _completed(content: Content, entry: Entry) -> Content:
    """With the columns that lie in files beside it."""
    if entry.among and abs(len(content.points) - entry.among) <= 1:
        raise NoShape("has a row per file, like a table of labels")
    for (name, values), (_, path) in zip(_beside(entry).items(), entry.beside):
        if len(values) == len(content.points):
            content.columns = {**content.columns, name: values}
        elif content.faces is not None and len(values) == len(content.faces):
            content.face_columns = {**content.face_columns, name: values}
        else:
            raise P2VError(f"has {len(content.points):,} points, but {path.name} has {len(values):,} rows; match them")
    return content


def _beside(entry: Entry) -> dict[str, np.ndarray]:
    def values(path: Path) -> np.ndarray:
        if not path.is_file():
            raise P2VError(f"has its labels in {path.name}, which is no ordinary file")
        if path.suffix.lower() == ".npy":
            return np.load(path, mmap_mode="r")
        if format_of(entry.path) == ".bin":  # SemanticKITTI: the upper half numbers the instance
            return np.fromfile(path, "<u4") & 0xFFFF
        return np.loadtxt(path, encoding="utf-8-sig", ndmin=1)

    return {name: values(path) for name, path in entry.beside}


def _reason(error: Exception, path: Path) -> str:
    if isinstance(error, P2VError):
        return str(error)
    if isinstance(error, OSError) and error.errno and error.filename:
        return f"cannot be opened: {error.strerror}"
    if isinstance(error, MemoryError):
        return "is too large for this machine's memory; split or thin it"
    if isinstance(error, EOFError):
        return "is cut short; copy it again"
    if "pickle" in str(error) or "Python objects" in str(error):
        return "holds pickled objects, which p2v never runs, or is not a NumPy file; save a plain array"
    return f"is damaged or is not {format_of(path)[1:].upper()} ({first_line(error)}); export it again"
