"""The store: one HDF5 file of cleaned clouds, which is mapped into memory for reading."""

import dataclasses
import functools
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from p2v.data.files.listing import readable
from p2v.data.files.signatures import LENGTH, signature
from p2v.data.files.tally import counted
from p2v.data.schema import Schema
from p2v.errors import P2VError
from p2v.files import FORMAT_VERSION, check_version

UNNAMED = "@"  # begins the file name of a store that has no name of its own
_ORIENTATIONS = {"aligned": "aligned", "upright": "facing any way", "any": "in any orientation", "open": "in all poses"}


@dataclass(frozen=True)
class Provenance:
    source: str
    signature: str  # of the source's file names, sizes and times
    options: dict[str, Any]  # those that the user gave
    layout: str | None  # the benchmark that it looks like
    layouts: list[str | None] = field(default_factory=list)  # of all the data sets in the source
    stated: dict[str, Any] = field(default_factory=dict)  # the options that its layout implies
    effective: dict[str, Any] = field(default_factory=dict)  # those that it was read with
    declared_at: float = 0.0  # when `data preprocess` last set its options
    fingerprint: str = ""  # of the content
    split_is_drawn: bool = False
    skipped: list[tuple[str, str]] = field(default_factory=list)  # file and reason
    label_choices: list[str] = field(default_factory=list)  # columns that --labels could name
    unused: list[str] = field(default_factory=list)  # inputs that all files have, and nobody asked for
    notes: list[str] = field(default_factory=list)

    @property
    def is_version_1(self) -> bool:
        return not self.layouts

    @classmethod
    def of(cls, path: Path) -> "Provenance":
        with _opened(path) as file:
            content = json.loads(file["provenance"][()])
            if content.pop("siblings", None):  # format version 1
                up, pool = (json.loads(file["schema"][()])[key] for key in ("up", "pool"))
                content["stated"] = {"up": up} if up and "up" not in content["options"] else {}
                content["options"]["aligned"] = True  # which is how all data was taken
                content["effective"] = {**content["options"], **content["stated"], "points": pool, "use": ""}
            return cls(**content)


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, locking=False) as file:
            check_version(int(file.attrs["format_version"]), path)
            yield file
    except (OSError, KeyError, json.JSONDecodeError):
        raise P2VError(f"{path} is damaged or is not a p2v store. Prepare its source again.") from None


class Store:
    # Only a table gives these: see data/targets.py.
    numbers: np.ndarray | None = None
    groups: np.ndarray | None = None  # shapes with the same number stay on one side of a split
    targets_digest: str | None = None

    def __init__(self, path: Path) -> None:
        self.path, self.provenance = path, Provenance.of(path)
        self.is_named = not path.name.startswith(UNNAMED)
        self.name = path.stem if self.is_named else readable(Path(self.provenance.source).name)
        with _opened(path) as file:
            self.schema = Schema(**json.loads(file["schema"][()]))
            self.offsets, self.labels, self.keys = (file[name][:] for name in ("offsets", "labels", "keys"))
            self.names: list[str] = json.loads(file["names"][()])
            self.splits: dict[str, np.ndarray] = {name: rows[:] for name, rows in file["splits"].items()}
            self.points = _mapped(file["points"], path)
            self.parts = _mapped(file["parts"], path) if self.schema.parts else None
            self.values = _mapped(file["values"], path) if self.schema.use else None
            self.metres = file["metres"][:] if "metres" in file else np.full(len(self.labels), np.nan)
            self._signatures = _mapped(file["signatures"], path) if "signatures" in file else None
        self.sizes = np.diff(self.offsets)

    def cloud(self, row: int, limit: int | None = None) -> dict[str, np.ndarray]:
        """A shape's first `limit` points, which are a fair sample of it, with their `parts` and `values` if any."""
        span = slice(self.offsets[row], self.offsets[row] + min(self.sizes[row], limit or sys.maxsize))
        every = {"points": self.points, "parts": self.parts, "values": self.values}
        return {name: array[span] for name, array in every.items() if array is not None}

    @functools.cached_property
    def signatures(self) -> np.ndarray:
        if self._signatures is not None:
            return self._signatures
        clouds = (self.cloud(row)["points"].T.astype(np.float64) for row in range(len(self.sizes)))  # format version 1
        return np.array([signature(cloud) for cloud in clouds]).reshape(-1, LENGTH)

    def readings(self) -> dict[str, list[dict[str, Any]]]:
        """What each file gave, so that an unchanged one need not be read again."""
        with _opened(self.path) as file:
            return json.loads(file["readings"][()]) if "readings" in file else {}

    def count(self, side: str) -> int:
        """Over all few-shot folds, if there are any."""
        return sum(len(rows) for name, rows in self.splits.items() if name.endswith(side))

    def description(self, most_files: int = 3) -> list[str]:
        schema, skipped = self.schema, self.provenance.skipped
        sides = ", ".join(f"{self.count(side):,} {side}" for side in ("train", "val", "test") if self.count(side))
        sides = "no test split given" if self.provenance.split_is_drawn else sides
        facts = [f"{counted(len(self.sizes), 'shape')} ({sides})"]
        facts += [counted(len(schema.classes), "class", "es")] if schema.classes else []
        facts += [counted(len(schema.parts), "part")] if schema.parts else []
        facts += [f"{schema.up} up"] if schema.up else []
        facts.append(_ORIENTATIONS[schema.orientation])
        facts += [f"units {schema.units}"] if schema.units else []
        facts += [f"with {' and '.join(schema.use)}"] if schema.use else []
        lines = [f"{self.name}: {', '.join(facts)}.", *self.provenance.notes]
        lines += [f"Skipped: {name} {problem}." for name, problem in skipped[:most_files]]
        if len(skipped) > most_files:
            lines.append(f"Skipped: {len(skipped) - most_files:,} more. `p2v data preprocess` lists them all.")
        return lines


def _mapped(dataset: h5py.Dataset, path: Path) -> np.ndarray:
    return np.asarray(np.memmap(path, dataset.dtype, "r", dataset.id.get_offset(), dataset.shape))


def write_index(
    file: h5py.File, schema: Schema, provenance: Provenance, texts: dict[str, Any], arrays: dict[str, np.ndarray]
) -> None:
    """Everything but the `points` and `parts` arrays."""
    file.attrs["format_version"] = FORMAT_VERSION
    described = {"schema": dataclasses.asdict(schema), "provenance": dataclasses.asdict(provenance), **texts}
    file.update({name: json.dumps(content) for name, content in described.items()})
    file.update(arrays)
