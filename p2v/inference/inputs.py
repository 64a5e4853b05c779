"""Files, folders and arrays as a stream of clean shapes. Nothing here imports torch."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from p2v.data import shelf
from p2v.data.benchmarks.layouts import recognise
from p2v.data.files.arrays import from_table
from p2v.data.files.listing import list_shapes, names_in, require_shapes, walk
from p2v.data.files.manifest import Entry
from p2v.data.files.options import FileOptions
from p2v.data.files.reading import Shape, cleaned, in_ranges, read
from p2v.data.files.tally import Tally, counted
from p2v.data.files.workers import in_groups, in_parallel
from p2v.data.schema import Schema
from p2v.data.store import Provenance
from p2v.errors import P2VError
from p2v.progress import notice, track


class Inputs:
    """Reads with the same options as a data set would: the user's, then the layout's, then the `assumed` ones."""

    def __init__(self, given: FileOptions, assumed: FileOptions, schema: Schema | None) -> None:
        self.given, self.assumed, self.schema = given, assumed, schema
        self.tally = Tally()
        self._granted: dict[str, None] = {}
        self._names_in = functools.cache(names_in)

    @functools.cached_property
    def _declared(self) -> list[Provenance]:
        return list(shelf.declared().values())

    def entries(self, paths: Iterable[str | os.PathLike[str]]) -> list[Entry]:
        return [part for path in paths for entry in self._listed(Path(path)) for part in in_ranges(entry)]

    def _listed(self, path: Path) -> Iterator[Entry]:
        if not os.path.lexists(path):
            raise P2VError(f"There is no file or folder {path}.")
        given = self.given.or_else(shelf.declared_options(path, self._declared))
        files, root = (walk(path), path) if path.is_dir() else ([path], None)
        manifest = require_shapes(list_shapes(files, root, given, self._names_in), path)
        self.tally.add_left_out(manifest.left_out)
        published: dict[Path, Entry] = {}
        with suppress(P2VError):  # a benchmark that is not whole is only files
            published = {entry.path: entry for benchmark in recognise(files) for entry in benchmark.entries}
        for entry in manifest.entries:
            known = published.get(entry.path, entry)
            options = self._options(given.or_else(known.options), entry.name)
            yield dataclasses.replace(entry, options=options, published=known.published, among=known.among)

    def _options(self, said: FileOptions, name: str) -> FileOptions:
        options = said.or_else(self.assumed)
        if self.schema:
            self.schema.check_up(options.up, name)
            model_says = self.schema.assumptions()
            usual = FileOptions(**dict(self.assumed.said().items() - model_says.said().items()))
            self._granted |= dict.fromkeys(self.schema.describe_reading(said.or_else(usual)))
        return options

    def shape_of(self, array: np.ndarray, name: str) -> Shape:
        options = self._options(self.given, name)
        try:
            return cleaned(Shape(name, content=from_table(array, options)), options)
        except P2VError as error:
            return Shape(name, problem=str(error))

    def read_ahead(self, entries: list[Entry], keep: str) -> Iterator[Shape]:
        """On all cores. A shape's `content` or `body` is costly to send, so it comes only if `keep` names it."""
        groups = in_groups(entries, 64)
        with track("Reading", len(entries), "files") as advance:
            for group, shapes in zip(groups, in_parallel(functools.partial(_read_group, keep), groups)):
                yield from shapes
                advance(len(group), "")

    def counting(self, shapes: Iterable[Shape], model_points: int) -> Iterator[Shape]:
        """Pass on all but the clutter, and say once at the end what the shapes were taken to be."""
        sparse, sizes = [], {}
        for shape in shapes:
            if shape.is_clutter:
                self.tally.add_clutter(shape.name)
                continue
            if shape.cloud:
                self.tally.add_shape(shape.cloud.dropped, shape.cloud.facts, [])
                sizes[shape.name] = shape.cloud.metres
                sparse += (
                    [(len(shape.cloud.points), shape.name)] if len(shape.cloud.points) < 0.9 * model_points else []
                )
            yield shape
        summary = " ".join([f"Read {counted(self.tally.shapes, 'shape')}.", *self._granted])
        odd_sizes = self.schema.remark_on_sizes(list(sizes), list(sizes.values())) if self.schema else ""
        for line in filter(None, [summary, *self.tally.lines(), odd_sizes]):
            notice(line)
        if sparse:
            fewest, name = min(sparse)
            which = f"{name} has" if len(sparse) == 1 else f"{len(sparse):,} clouds are sparse: the smallest has"
            notice(
                f"{which} {fewest:,} points, filled in to the model's {model_points:,}. "
                "Expect less accuracy, unless its training shapes were as sparse."
            )


def _read_group(keep: str, entries: list[Entry]) -> list[Shape]:
    def lightened(shape: Shape) -> Shape:
        if shape.cloud:
            shape.body, shape.cloud.surface = shape.cloud.body() if keep == "body" else None, None
        return shape if keep == "content" else dataclasses.replace(shape, content=None)

    return [lightened(shape) for entry in entries for shape in read(entry)]


def all_readable(shapes: Iterable[Shape]) -> Iterator[Shape]:
    for shape in shapes:
        if shape.problem:
            raise P2VError(f"{shape.name} {shape.problem}.")
        yield shape
