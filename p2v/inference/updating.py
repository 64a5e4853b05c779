"""Bringing a collection up to date with some files and folders. Only new and changed files are read."""

import functools
import os
import time
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from p2v.data.batches import Batch
from p2v.data.files.listing import readable
from p2v.data.files.manifest import Entry, stamp
from p2v.data.files.options import FileOptions
from p2v.data.files.reading import Shape
from p2v.errors import P2VError
from p2v.files import FORMAT_VERSION, digest, replacing
from p2v.inference import locating
from p2v.inference.collection import Collection, Columns, offsets_by_column
from p2v.inference.model import Model, patch_centers, point_features
from p2v.inference.packing import Spool, add_array
from p2v.outputs import Output

SAVE_SECONDS = 20
SAVING_SHARE = 0.1  # of the time, at most
_TEXTS = ("files", "paths", "versions")


def earlier_collection(output: Output, model: Model, level: str) -> Collection | None:
    """The collection to add to. Any other file there must be one that the command may replace."""
    if output.force or not os.path.isfile(output.path):
        output.check()
        return None
    try:
        earlier = Collection(output.path)
    except P2VError:
        output.check()
        return None
    if earlier.level == level and earlier.fingerprint == model.settled(earlier.orientation).fingerprint():
        return earlier
    if output.is_own:
        return None
    raise P2VError(f"{output.path} was made with other weights or another --level. Replace it with --force.")


class Update:
    def __init__(
        self,
        output: Output,
        earlier: Collection | None,
        model: Model,
        level: str,
        entries: list[Entry],
        paths: list[Path],
    ) -> None:
        self.output, self.earlier, self.level = output, earlier, level
        self._real_folder = functools.cache(self._below_its_root)
        self._folders = [path for path in paths if path.is_dir()]
        self.versions = {self._place(entry.path): _version(entry) for entry in entries}
        orientations = {entry.options.orientation for entry in entries}
        common = min(orientations, key=["any", "upright", "aligned"].index)
        self.model = model.settled(earlier.orientation if earlier else common)
        self.old: dict[str, list[int]] = defaultdict(list)  # rows of the earlier collection by file
        self.new: dict[str, list[int]] = defaultdict(list)
        self.texts: dict[str, list[str]] = {name: [] for name in _TEXTS}
        self.counts: Counter[str] = Counter()
        self._moved: set[tuple[str, str]] = set()
        current = self._take_stock(earlier, entries) if earlier else set()
        first = {(self._place(entry.path), entry.rows): entry for entry in reversed(entries)}  # if named twice
        self.unread = [entry for (place, _), entry in reversed(first.items()) if place not in current]

    def _place(self, path: Path) -> str:
        return readable(self._real_folder(path.parent) + path.name)

    def _below_its_root(self, folder: Path) -> str:
        """Links within a named folder are not followed, so that its files are known to be its own."""
        root = next((root for root in self._folders if folder.is_relative_to(root)), folder)
        return os.path.normpath(Path(os.path.realpath(root), folder.relative_to(root))).rstrip(os.sep) + os.sep

    def _take_stock(self, earlier: Collection, entries: list[Entry]) -> set[str]:
        """Keep the rows that still stand for a file. Returns the files that have not changed."""
        folders = tuple(readable(self._real_folder(path)) for path in self._folders)
        names, current = {entry.name for entry in entries}, set()
        likenesses = {_likeness(*known) for known in self.versions.items()}
        for row, (name, place, version) in enumerate(zip(*(earlier.columns[name].tolist() for name in _TEXTS))):
            if place in self.versions:
                current |= {place} if version == self.versions[place] else set()
            elif not place:  # format version 1 knew only the name
                if name in names or name.rpartition("[")[0] in names:
                    continue
            elif place.startswith(folders):
                self.counts["dropped"] += 1
                continue
            elif _likeness(place, version) in likenesses and not os.path.exists(place):
                self._moved.add(_likeness(place, version))
                continue
            self.old[place].append(row)
        return current

    def run(self, read: Callable[[list[Entry]], Iterable[Shape]], usual: FileOptions) -> None:
        """It saves now and then, between two files, so that a kill loses little."""
        self.output.path.parent.mkdir(parents=True, exist_ok=True)
        due = time.monotonic() + SAVE_SECONDS
        with Spool(self.output.path.parent) as spool:
            for shape, encoded in self.model.encoded(read(self.unread)):
                assert shape.path
                place = self._place(shape.path)
                if self.new and place not in self.new and (started := time.monotonic()) > due:
                    self._save(spool, usual)
                    due = time.monotonic() + max(SAVE_SECONDS, (time.monotonic() - started) / SAVING_SHARE)
                self._add(spool, shape, encoded, place)
            for entry in self.unread:  # a file that can no longer be read
                if (place := self._place(entry.path)) not in self.new:
                    self.counts["dropped"] += len(self.old.pop(place, ()))
            self.counts["total"] = sum(map(len, (self.old | self.new).values()))
            if not self.counts["total"]:
                raise P2VError("No shape could be read, so nothing was written.")
            if self.new or self.counts["dropped"]:
                self._save(spool, usual)

    def _add(self, spool: Spool, shape: Shape, encoded: Batch, place: str) -> None:
        has_moved = _likeness(place, self.versions[place]) in self._moved
        self.counts["changed" if place in self.old else "moved" if has_moved else "added"] += 1
        self.new[place].append(len(self.texts["files"]))
        for name, text in zip(_TEXTS, (shape.name, place, self.versions[place])):
            self.texts[name].append(text)
        columns: dict[str, Iterable[Any]]
        if self.level == "shape":
            assert shape.body
            body, signature = shape.body
            columns = {"embeddings": [encoded["whole"].cpu().numpy()], "signatures": [signature[None]]}
            columns |= {"vertices": [body.points], "faces": [body.faces]}
            columns |= {"millimetres": [np.array([body.millimetres])], "sizes": [np.array([body.size])]}
        elif self.level == "patch":
            columns = {
                "embeddings": [encoded["tokens"].cpu().numpy()],
                "centers": [patch_centers(shape, encoded)[None]],
            }
        else:
            columns = {"embeddings": (piece.astype(np.float32) for piece in point_features(shape, encoded))}
        for name, pieces in columns.items():
            count = 0
            for piece in pieces:
                spool.append(name, piece)
                count += len(piece)
            if offsets := offsets_by_column(self.level).get(name):
                spool.append(offsets, np.array([count]))

    def _save(self, spool: Spool, usual: FileOptions) -> None:
        ragged, model = offsets_by_column(self.level), self.model
        fresh = spool.arrays() | {name: np.array(texts) for name, texts in self.texts.items() if texts}
        fresh |= {name: np.append(0, fresh[name].cumsum()) for name in ragged.values() if name in fresh}
        stretches = self._stretches(fresh)
        facts = {
            "format_version": FORMAT_VERSION,
            "stamp": self.output.stamp.encode() if self.holds_only_these() else b"",
            "model": model.name if locating.is_name(model.name) else str(Path(model.name).resolve()),
            "fingerprint": model.fingerprint(),
            "level": self.level,
            "orientation": model.schema.orientation,
            "up": usual.up or "",
            "units": usual.units or "",
        }
        extras = {"shape": ["signatures", "millimetres", "sizes"], "patch": ["centers"]}.get(self.level, [])
        with replacing(self.output.path) as temporary:
            with temporary.open("wb") as file:
                np.savez(file, **facts)  # type: ignore[arg-type]
            with zipfile.ZipFile(temporary, "a") as archive:
                for name in [name for name in (*_TEXTS, "embeddings", *extras) if name not in ragged]:
                    add_array(archive, name, (source[name][start:end] for source, start, end in stretches))
                for name, offsets in ragged.items():
                    bounds = [source[offsets][start : end + 1] for source, start, end in stretches]
                    add_array(archive, name, (source[name][b[0] : b[-1]] for (source, *_), b in zip(stretches, bounds)))
                    add_array(archive, offsets, [np.append(0, np.concatenate([*map(np.diff, bounds)]).cumsum())])

    def holds_only_these(self) -> bool:
        """Only then may the same command, with new weights, replace it."""
        return self.old.keys() <= self.versions.keys()

    def _stretches(self, fresh: Columns) -> list[tuple[Columns, int, int]]:
        """The rows to write, as runs from either source: other folders' first, then these files in their order."""
        found: list[tuple[Columns, int, int]] = []
        for place in [*(place for place in self.old if place not in self.versions), *self.versions]:
            source = fresh if place in self.new or not self.earlier else self.earlier.columns
            for row in self.new.get(place) or self.old.get(place) or []:
                goes_on = found and found[-1][0] is source and found[-1][2] == row
                found.append((source, found.pop()[1] if goes_on else row, row + 1))
        return found


def _likeness(place: str, version: str) -> tuple[str, str]:
    """What a move leaves alone: a file's name, size and time."""
    return place.rpartition(os.sep)[2], version.partition(" ")[0]


def _version(entry: Entry) -> str:
    """The file's size and time, and a hash of all that reading it depends on."""
    stamps = [stamp(path) for path in (entry.path, *(path for _, path in entry.beside))]
    options = {name: value for name, value in entry.options.said().items() if value}
    return f"{stamps[0][0]}-{stamps[0][1]} {digest([stamps, options])}"
