"""Files, folders and arrays as a stream of clean shapes. Nothing here imports torch."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from p2v.data.reading import SUFFIXES, Item, Options, Shape, holds_shapes, in_ranges, likely_notes, read, walk
from p2v.data.workers import in_groups, in_parallel
from p2v.errors import P2VError
from p2v.progress import notice


def find_items(paths: Iterable[str | os.PathLike[str]]) -> list[Item]:
    items = []
    for path in map(Path, paths):
        if not path.exists():
            raise P2VError(f"There is no file or folder {path}.")
        files = [file for file in walk(path) if holds_shapes(file)] if path.is_dir() else [path]
        if not files:
            raise P2VError(f"{path} has no point clouds or meshes. p2v reads {' '.join(SUFFIXES)}")
        optional = likely_notes(files, in_folder=[file.parent != path for file in files])
        items += [Item(file, str(file), optional=is_optional) for file, is_optional in zip(files, optional)]
    return [part for item in items for part in in_ranges(item)]


def _read_group(options: Options, originals: bool, items: list[Item]) -> list[Shape]:
    shapes = [shape for item in items for shape in read(item, options)]
    for shape in shapes if not originals else ():
        shape.geometry = None  # costly to send between processes
    return shapes


def read_ahead(items: Sequence[Item], options: Options, originals: bool) -> Iterator[tuple[int, list[Shape]]]:
    """A number of items at a time, and their shapes."""
    groups = in_groups(items, 64)
    return zip(map(len, groups), in_parallel(partial(_read_group, options, originals), groups))


def with_notices(shapes: Iterable[Shape], points: int) -> Iterator[Shape]:
    """Pass shapes on, and say once at the end what cleaning did to them."""
    dropped: Counter[str] = Counter()
    sparse = []
    for shape in shapes:
        if shape.cloud:
            dropped.update(shape.cloud.dropped)
            if len(shape.cloud.points) < 0.9 * points:
                sparse.append((len(shape.cloud.points), shape.name))
        yield shape
    if dropped:
        notice(f"Points dropped: {', '.join(f'{count:,} {why}' for why, count in dropped.items())}.")
    if sparse:
        fewest, name = min(sparse)
        which = f"{name} has" if len(sparse) == 1 else f"{len(sparse):,} clouds have as few as"
        notice(f"{which} {fewest:,} points, and the model was trained on {points:,}. Expect less accuracy.")
