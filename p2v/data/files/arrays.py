"""NPY, NPZ, HDF5 and raw float32 files. The first three hold one cloud (N, 3+) or a stack of them (S, N, 3+)."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from p2v.data.files.content import (
    Content,
    NoShape,
    are_coordinates,
    check_first_column,
    find_axes,
    from_columns,
    stated_names,
)
from p2v.data.files.options import MAX_POINTS, MIN_POINTS, FileOptions, check_limit
from p2v.data.files.split_names import split_and_rest
from p2v.data.files.values import is_wanted
from p2v.errors import P2VError

SUFFIXES = (".npy", ".npz", ".h5", ".hdf5")
POINT_NAMES = ("points", "xyz", "pos", "vertices", "coords", "coord", "pointcloud", "pc", "data")
CLASS_NAMES = ("label", "labels", "class", "classes", "y", "target", "targets")
MAX_EXPANSION = 200  # of a compressed file, once past FREE_BYTES
FREE_BYTES = 1 << 26

Arrays = Mapping[str, Any]


@contextmanager
def _opened(path: Path) -> Iterator[Arrays]:
    if path.suffix.lower() in (".h5", ".hdf5"):
        with h5py.File(path, locking=False) as file:
            arrays: dict[str, Any] = {}
            file.visititems(lambda name, item: arrays.update({name: item}) if _has_shape(item) else None)
            _check_expansion(path, sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays.values()))
            leaves = {name.rpartition("/")[2]: array for name, array in arrays.items()}
            yield _flattened(leaves if len(leaves) == len(arrays) else arrays)  # groups matter only if names repeat
    elif path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            _check_expansion(path, size := sum(member.file_size for member in archive.infolist()))
        if size > 24 * MAX_POINTS:
            raise P2VError(f"unpacks to more than the limit of {MAX_POINTS:,} points; split it")
        with np.load(path) as archive:
            yield _flattened({name: archive[name] for name in archive if not _is_pickled(archive, name)})
    else:
        yield _flattened({"points": np.load(path, mmap_mode="r" if path.stat().st_size > 1 << 22 else None)})


def _has_shape(item: Any) -> bool:
    return getattr(item, "shape", None) is not None


def _check_expansion(path: Path, size: int) -> None:
    if size > max(FREE_BYTES, MAX_EXPANSION * path.stat().st_size):
        raise P2VError(
            f"claims {size / 1e6:,.0f} MB, over {MAX_EXPANSION} times its size, so it is empty or unfinished"
        )


def _is_pickled(archive: Any, name: str) -> bool:
    with archive.zip.open(f"{name}.npy") as member:
        return b"'|O'" in member.read(128)


def _flattened(arrays: Arrays) -> Arrays:
    """The fields of a structured array count as arrays of their own."""
    flat: dict[str, Any] = {}
    for name, array in arrays.items():
        flat |= {field: array[field] for field in array.dtype.names} if array.dtype.names else {name: array}
    return flat


def is_own_output(path: Path) -> bool:
    """Whether this is a collection or a store of p2v's."""
    if path.suffix.lower() == ".npy":
        return False
    try:
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                return {"embeddings.npy", "fingerprint.npy"} <= set(archive.namelist())
        with h5py.File(path, locking=False) as file:
            return "format_version" in file.attrs and "provenance" in file
    except Exception:
        return False  # reading it will say why


def _points_name(arrays: Arrays) -> str | None:
    """None if x, y and z are arrays of their own."""
    if (found := find_axes(list(arrays))) and all(list(arrays.values())[axis].ndim for axis in found[0]):
        return None
    names = {name.lower(): name for name in arrays}
    candidates = [name for name, array in arrays.items() if array.ndim in (2, 3) and array.shape[-1] >= 3]
    preferred = [names[name] for name in POINT_NAMES if name in names]
    if not preferred and len(candidates) != 1:
        held = ", ".join(f"{name} {array.shape}" for name, array in list(arrays.items())[:6]) or "no arrays"
        raise P2VError(f"holds {held}; name the array of points `points`")
    return (preferred or candidates)[0]


def stack_size(path: Path) -> int:
    """The number of clouds in a stack; 0 for a single cloud."""
    with _opened(path) as arrays:
        name = _points_name(arrays)
        return len(arrays[name]) if name and _is_stack(arrays[name], arrays) else 0


def _is_stack(array: Any, arrays: Arrays) -> bool:
    """An array (A, B, 3+) is either A clouds, or one scan that is organised like an image."""
    if array.ndim != 3 or len(array) < 8 or array.shape[2] >= MIN_POINTS or _classes(arrays, len(array)) is not None:
        return array.ndim == 3
    if not MIN_POINTS <= array.shape[1] <= 1 << 14 or array.dtype.kind not in "fiu":
        return array.shape[1] >= MIN_POINTS
    starts = np.linspace(0, len(array) - 2, 12).astype(int)
    pairs = np.stack([array[start : start + 2, :, :3] for start in starts]).astype(np.float64)  # (12, 2, B, 3)
    pairs[(pairs == 0).all(3)] = np.nan
    rows = pairs[:, 0]
    steps = (np.diff(rows, axis=1), pairs[:, 1] - rows, rows - np.nanmean(rows, 1, keepdims=True))
    along, across, extent = (np.nanmedian(np.linalg.norm(step, axis=2)) for step in steps)
    sweep = np.linalg.norm(np.nanstd(np.nanmean(rows, 1), 0))
    if max(along, across) < 0.3 * extent and sweep > 0.2 * extent:  # neighbors both ways, and rows that move on
        return False
    missing = np.isnan(rows.sum(2))
    if (missing[:, :-1] & ~missing[:, 1:]).mean() > 0.03:  # holes, where a stack's padding would come last
        raise P2VError(
            f"has shape {array.shape} with holes, so it could be one organised scan or a stack of clouds; "
            "reshape a scan to (points, 3), or save each cloud alone"
        )
    return True


def _classes(arrays: Arrays, count: int) -> Any:
    return _per_shape(arrays, CLASS_NAMES, count)


def _per_shape(arrays: Arrays, names: tuple[str, ...], count: int) -> Any:
    fitting = {name.lower(): array for name, array in arrays.items() if array.size == count}
    return next((fitting[name] for name in names if name in fitting), None)


def _values(array: Any, rows: slice) -> list[Any]:
    values = np.ravel(array)[rows].tolist()
    return [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values]


def read_arrays(
    path: Path, options: FileOptions, rows: slice, beside: Arrays
) -> Iterator[tuple[int | None, Content, Any, str | None]]:
    """Each cloud's row in the stack, its content, and its class and split if the file has them."""
    with _opened(path) as arrays:
        name = _points_name(arrays)
        if name is None:
            check_limit(max(array.size for array in arrays.values()))
            yield None, from_columns({key: np.asarray(array) for key, array in arrays.items()}), None, None
            return
        points = arrays[name]
        others = {key: array for key, array in arrays.items() if key != name and array.ndim}
        if not _is_stack(points, arrays):
            check_limit(points.size // min(points.shape[-2:], default=1) if points.size else 0)
            table = np.asarray(points).reshape(-1, points.shape[2]) if points.ndim == 3 else np.asarray(points)
            content = from_table(table, options, _wanted(others, options, slice(None)))
            if (faces := others.get("faces", others.get("triangles"))) is not None:
                content.faces = np.asarray(faces)
            label = _classes(arrays, 1)
            yield None, content, None if label is None else _values(label, slice(None))[0], None
            return
        check_limit(max(points.shape[1:]))
        others |= beside
        classes = _classes(others, len(points))
        labels = None if classes is None else _values(classes, rows)
        splits = _splits(_per_shape(others, ("split", "splits", "subset"), len(points)), rows)
        per_point = {key: array for key, array in others.items() if array is not classes and len(array) == len(points)}
        columns = _wanted(per_point, options, rows)
        for number, table in enumerate(points[rows]):
            own = {key: None if values is None else values[number] for key, values in columns.items()}
            row = (rows.start or 0) + number if len(points) > 1 else None
            yield row, from_table(table, options, own), labels and labels[number], splits[number] if splits else None


def _splits(array: Any, rows: slice) -> list[str | None]:
    words = [] if array is None else _values(array, rows)
    known = {word: split_and_rest(str(word))[0] for word in set(words)}
    for word in (word for word, split in known.items() if split is None):
        raise P2VError(f"has the split {word}; call each train, val or test")
    return [known[word] for word in words]


def _wanted(arrays: Arrays, options: FileOptions, rows: slice) -> dict[str, Any]:
    """Arrays that nothing will use stay on disk."""
    return {name: array[rows] if is_wanted(name, options) else None for name, array in arrays.items()}


def from_table(table: np.ndarray, options: FileOptions, more: Arrays | None = None) -> Content:
    """An array without names: the first three columns are the point, unless --columns says otherwise."""
    if table.ndim == 2 and 3 <= len(table) <= 16 and table.shape[1] >= MIN_POINTS:
        table = table.T  # channels first
    if table.ndim != 2 or table.shape[1] < 3 or table.dtype.kind not in "fiu":
        raise P2VError(f"needs numbers of shape (points, 3 or more), not {table.dtype} of shape {table.shape}")
    check_limit(len(table))
    if options.columns:
        return from_columns({**dict(zip(stated_names(options.columns, table.shape[1]), table.T)), **(more or {})})
    if table.shape[1] >= MIN_POINTS:
        raise NoShape(f"has shape {table.shape}, like an image or a table of features; if not, pass --columns x,y,z")
    if are_coordinates(table[:200, 1:4]):
        check_first_column(table[:, 0])
    unnamed = {str(number + 1): table[:, number] for number in range(3, table.shape[1])}
    return Content(table[:, :3], {**(more or {}), **unnamed}, source="columns 1-3" if unnamed else "")


def read_raw(path: Path, options: FileOptions) -> Content:
    """Bare float32, as KITTI and nuScenes write it. Only the user knows how many make a point."""
    if not options.columns:
        raise P2VError("has no header; if it is float32, name its columns, as in KITTI's --columns x,y,z,intensity")
    width = options.columns.count(",") + 1
    count, extra = divmod(path.stat().st_size, 4 * width)
    check_limit(count)
    if extra:
        raise P2VError(f"does not divide into rows of {width} float32 numbers; check --columns")
    return from_table(np.fromfile(path, "<f4").reshape(-1, width), options)
