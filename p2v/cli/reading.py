"""The files that a command was given, read for a model."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Exit

from p2v.cli import display
from p2v.cli import options as o
from p2v.data.files.options import NOTHING, FileOptions
from p2v.errors import P2VError
from p2v.tables import Table

if TYPE_CHECKING:
    from p2v.data.files.manifest import Entry
    from p2v.data.files.reading import Shape
    from p2v.inference.model import Model


class Reading:
    """The readable shapes among some paths. The others are named and counted."""

    def __init__(self, model: "Model", paths: list[Path], files: o.Files, usual: FileOptions = NOTHING) -> None:
        self.model, self.inputs = model, model.inputs(files.options, usual)
        self.entries = self.inputs.entries(paths)
        self.failed: list[dict[str, Any]] = []
        self.order: dict[str, int] = {}

    def shapes(self, keep: str = "", entries: list["Entry"] | None = None) -> Iterator["Shape"]:
        read = self.inputs.read_ahead(self.entries if entries is None else entries, keep)
        for shape in self.inputs.counting(read, self.model.settings.data.points):
            self.order.setdefault(shape.name, len(self.order))
            if not shape.problem:
                yield shape
            elif [entry.name for entry in self.entries] == [shape.name]:
                raise P2VError(f"{shape.name} {shape.problem}.")
            else:
                display.say(f"Skipped: {shape.name} {shape.problem}.", "yellow")
                self.failed.append({"file": shape.name, "error": shape.problem})

    def again(self, names: list[str]) -> Iterator["Shape"]:
        """Some of the shapes once more, with their files' content."""
        wanted = set(names)
        files = wanted | {name.rpartition("[")[0] for name in names}  # of the rows of a stack
        entries = [entry for entry in self.entries if entry.name in files]
        return (shape for shape in self.inputs.read_ahead(entries, "content") if shape.name in wanted and shape.cloud)

    def finish(self, results: list[dict[str, Any]], table: Table, as_json: bool = False, as_csv: bool = False) -> None:
        if self.failed:
            table.notes.append(f"Incomplete: {len(self.failed):,} of {len(self.order):,} could not be read.")
        if as_json:
            display.write_json(sorted(results + self.failed, key=lambda result: self.order[result["file"]]))
            for note in table.notes:
                display.say(note)
        else:
            display.show(table, "csv" if as_csv else "terminal")
        if self.failed:
            raise Exit(display.INCOMPLETE)
