"""What listing a source finds, before anything is read."""

from dataclasses import dataclass, field
from pathlib import Path

from p2v.data.files.options import FileOptions


@dataclass(frozen=True)
class Entry:
    """A file, or some rows of one, with what its place says about it."""

    path: Path
    name: str
    split: str | None = None
    label: str | None = None
    options: FileOptions = field(default_factory=FileOptions)
    published: bool = False  # a benchmark's own points, which are not cleaned
    beside: tuple[tuple[str, Path], ...] = ()  # more columns, each in a file of its own
    rows: tuple[int, int] | None = None
    among: int = 0  # for text that may be a list or a note: how many shapes it could be about


@dataclass
class Manifest:
    """One data set."""

    entries: list[Entry]
    layout: str | None = None  # its name in the catalog
    classes: list[str] = field(default_factory=list)  # what numeric labels mean, and the order of classes
    left_out: list[tuple[str, str]] = field(default_factory=list)  # files that are no shapes: kind and name
    lists: list[Path] = field(default_factory=list)  # text that holds no shape, but may name some
    own_outputs: list[Path] = field(default_factory=list)


def stamp(path: Path) -> tuple[int, int, int]:
    """Size and times: these change whenever the file does."""
    try:
        stat = path.stat()
    except OSError:
        return 0, 0, 0  # reading it will say why
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
