"""NPY, NPZ and HDF5 files, which hold one cloud (N, 3+) or a stack of them (S, N, 3+)."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from p2v.data.cloud import MAX_POINTS, Geometry, check_limit
from p2v.data.labels import as_labels, find_labels, plain_name, unnamed_labels
from p2v.errors import P2VError

SUFFIXES = (".npy", ".npz", ".h5", ".hdf5")
POINT_NAMES = ("points", "xyz", "data", "pos", "vertices", "coords", "pointcloud", "pc")


@contextmanager
def open_arrays(path: Path) -> Iterator[Mapping[str, Any]]:
    if path.suffix.lower() in (".h5", ".hdf5"):
        with h5py.File(path, locking=False) as file:
            arrays: dict[str, Any] = {}
            file.visititems(lambda name, item: arrays.update({name: item}) if hasattr(item, "shape") else None)
            yield arrays
    elif path.suffix.lower() == ".npz":
        if is_collection(path):
            raise P2VError("is a collection from p2v embed; pass the shapes themselves")
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > 24 * MAX_POINTS:
                raise P2VError(f"unpacks to more than the limit of {MAX_POINTS:,} points; split it")
        with np.load(path) as archive:
            yield {name: archive[name] for name in archive if not _is_pickled(archive, name)}
    else:
        array = np.load(path, mmap_mode="r" if path.stat().st_size > 1 << 22 else None)
        yield {name: array[name] for name in array.dtype.names} if array.dtype.names else {"points": array}


def is_collection(path: Path) -> bool:
    """Whether `p2v embed` wrote this file, perhaps beside the shapes."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {"embeddings.npy", "fingerprint.npy"} <= set(archive.namelist())
    except Exception:
        return False  # reading it will say why


def _is_pickled(archive: Any, name: str) -> bool:
    with archive.zip.open(f"{name}.npy") as member:
        return b"'|O'" in member.read(128)


def _points(arrays: Mapping[str, Any]) -> Any:
    names = {plain_name(name): name for name in arrays}
    if set("xyz") <= names.keys():
        check_limit(arrays[names["x"]].size)
        return np.stack([np.ravel(arrays[names[axis]]) for axis in "xyz"], 1)
    candidates = [name for name, array in arrays.items() if array.ndim in (2, 3) and array.shape[-1] >= 3]
    preferred = [names[name] for name in POINT_NAMES if name in names]
    if not preferred and len(candidates) != 1:
        held = ", ".join(f"{name} {array.shape}" for name, array in list(arrays.items())[:6]) or "no arrays"
        raise P2VError(f"holds {held}; name the array of points `points`")
    return arrays[(preferred or candidates)[0]]


def stack_size(path: Path) -> int:
    """The number of clouds in a stack; 0 for a single cloud."""
    with open_arrays(path) as arrays:
        points = _points(arrays)
        return len(points) if points.ndim == 3 else 0


def read_arrays(path: Path, labels: str | None, rows: slice) -> Iterator[tuple[int | None, Geometry, Any]]:
    """Each cloud's row in the stack, its geometry, and its class if the file has one."""
    with open_arrays(path) as arrays:
        points = _points(arrays)
        check_limit(points.shape[-2] if points.ndim > 1 else 0)
        if points.ndim != 3:
            cloud = np.asarray(points)
            faces = np.asarray(arrays["faces"]) if "faces" in arrays else None
            yield None, Geometry(cloud, faces, _point_labels(cloud, arrays, labels)), None
            return
        count = len(points)
        per_shape = (arrays[name] for name in ("label", "labels") if name in arrays)
        classes = next((np.ravel(array)[rows] for array in per_shape if array.size == count), None)
        per_point = {name: array for name, array in arrays.items() if array.shape == points.shape[:2]}
        per_point = {name: array[rows] for name, array in per_point.items()}
        for number, cloud in enumerate(points[rows]):
            own = {name: array[number] for name, array in per_point.items()}
            row = (rows.start or 0) + number if count > 1 else None
            label = None if classes is None else classes[number].item() if classes.dtype != object else classes[number]
            yield row, Geometry(cloud, None, _point_labels(cloud, own, labels)), label


def _point_labels(cloud: np.ndarray, arrays: Mapping[str, Any], labels: str | None) -> np.ndarray | None:
    if cloud.ndim != 2 or cloud.dtype.kind not in "fiu":
        return None
    if labels and labels.isdecimal() and 0 < int(labels) <= cloud.shape[1]:
        return as_labels(cloud[:, int(labels) - 1], cloud, labels)
    named = find_labels(arrays, arrays.__getitem__, cloud, labels)
    return unnamed_labels(cloud[:, -1], cloud) if named is None and cloud.shape[1] in (4, 7) else named
