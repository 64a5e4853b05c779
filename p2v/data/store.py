"""The prepared store: one HDF5 file of cleaned clouds, which is mapped into memory for reading."""

import copy
import dataclasses
import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from p2v.data.cloud import turned
from p2v.errors import P2VError
from p2v.files import FORMAT_VERSION, check_version

POOL = 8192


def data_home() -> Path:
    if chosen := os.environ.get("P2V_DATA"):
        return Path(chosen).expanduser()
    caches = {"win32": os.environ.get("LOCALAPPDATA"), "darwin": "~/Library/Caches"}
    return Path(caches.get(sys.platform, os.environ.get("XDG_CACHE_HOME")) or "~/.cache").expanduser() / "p2v"


@dataclass(frozen=True)
class Schema:
    """What a model must know about its data. It travels from the store into every checkpoint."""

    classes: list[str] = field(default_factory=list)
    parts: list[int] = field(default_factory=list)  # the label values, ascending
    class_parts: list[list[int]] = field(default_factory=list)  # per class, positions in `parts`
    up: str | None = None  # the files' up axis, which was turned to y. None: unknown, and left alone
    pool: int = POOL  # sampling chooses among this many points of a cloud
    benchmark: str | None = None  # set only if the data has the published sizes


@dataclass(frozen=True)
class Provenance:
    source: str
    signature: str  # of the source's file names, sizes and times
    options: dict[str, Any]  # those that the user gave
    layout: str | None  # the benchmark that it looks like
    siblings: int  # how many data sets the source holds
    fingerprint: str = ""  # of the content
    split_is_drawn: bool = False
    skipped: list[tuple[str, str]] = field(default_factory=list)  # file and reason
    notes: list[str] = field(default_factory=list)


class Store:
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.stem
        try:
            with h5py.File(path, locking=False) as file:
                check_version(int(file.attrs["format_version"]), path)
                self.schema = Schema(**json.loads(file["schema"][()]))
                self.provenance = Provenance(**json.loads(file["provenance"][()]))
                self.offsets, self.labels, self.keys = (file[name][:] for name in ("offsets", "labels", "keys"))
                self.names: list[str] = json.loads(file["names"][()])
                self.splits: dict[str, np.ndarray] = {name: rows[:] for name, rows in file["splits"].items()}
                self.points = _mapped(file["points"], path)
                self.parts = _mapped(file["parts"], path) if self.schema.parts else None
        except (OSError, KeyError, json.JSONDecodeError):
            raise P2VError(f"{path} is damaged or is not a p2v store. Prepare its source again.") from None
        self.sizes = np.diff(self.offsets)
        self._assumed_up: str | None = None

    def assuming(self, up: str) -> "Store":
        """Data of unknown axis, turned as it is read. The file stays as it is."""
        view = copy.copy(self)
        view.schema, view._assumed_up = dataclasses.replace(self.schema, up=up), up
        return view

    def cloud(self, row: int, limit: int | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        """A shape's first `limit` points, which are a fair sample of it, and their part labels."""
        span = slice(self.offsets[row], self.offsets[row] + min(self.sizes[row], limit or sys.maxsize))
        return turned(self.points[span], self._assumed_up), None if self.parts is None else self.parts[span]


def check_up_axes(model: Schema, store: Store) -> None:
    """Shapes of unknown axis were never turned, so they match only others that were not."""
    if model.up in ("x", "z") and store.schema.up is None:
        raise P2VError(f"The model was trained on {model.up}-up files. Say how these stand, as in: --up {model.up}")
    if model.up is None and store.schema.up in ("x", "z"):
        raise P2VError(
            f"The model was trained on files with no stated up axis, and {store.name} is {store.schema.up}-up, "
            "so they may not stand alike. Train it again with --up."
        )


def _mapped(dataset: h5py.Dataset, path: Path) -> np.ndarray:
    return np.asarray(np.memmap(path, dataset.dtype, "r", dataset.id.get_offset(), dataset.shape))


def is_store(path: Path) -> bool:
    try:
        with h5py.File(path, locking=False) as file:
            return "format_version" in file.attrs and "provenance" in file
    except OSError:
        return False


def write_index(
    file: h5py.File,
    schema: Schema,
    provenance: Provenance,
    names: list[str],
    sizes: np.ndarray,
    labels: np.ndarray,
    keys: np.ndarray,
    splits: dict[str, np.ndarray],
) -> None:
    """Everything but the `points` and `parts` arrays."""
    file.attrs["format_version"] = FORMAT_VERSION
    file["schema"] = json.dumps(dataclasses.asdict(schema))
    file["provenance"] = json.dumps(dataclasses.asdict(provenance))
    file["names"] = json.dumps(names)
    file["offsets"] = np.concatenate([[0], np.cumsum(sizes)])
    file["labels"], file["keys"] = labels, keys
    for name, rows in splits.items():
        file[f"splits/{name}"] = rows
