"""Which of a file's columns holds the part label of each point."""

import re
from dataclasses import dataclass, field

import numpy as np

from p2v.data.files.content import Content, plain_name
from p2v.data.files.options import FileOptions
from p2v.errors import P2VError

UNLABELLED = np.iinfo(np.int32).min
MAX_UNNAMED_PARTS = 64  # per file; more distinct values are a measurement, such as intensity
_LABEL_NAME = re.compile(
    r"(gt|sem|semantic|part|point|class|seg)?"
    r"(labels?|parts?|pid|segs?|segments?|segmentation|class|classes|classification|category|semantics?|gt)"
    r"(ids?|gt|\d+)?"
)


@dataclass
class Parts:
    labels: np.ndarray | None = None  # int32, per point or per face
    per_face: bool = False
    column: str = ""
    choices: list[str] = field(default_factory=list)  # without labels: the columns that --labels could name


def could_be_labels(name: str, options: FileOptions) -> bool:
    if options.labels:
        return plain_name(name) == plain_name(options.labels)
    return bool(_LABEL_NAME.fullmatch(plain_name(name)))


def find_parts(content: Content, options: FileOptions) -> Parts:
    """Only a name makes a column the labels, and only if no other column has such a name and other values."""
    tables = [(content.columns, len(content.points), False)]
    tables += [] if content.faces is None else [(content.face_columns, len(content.faces), True)]
    found = [
        Parts(labels, per_face, name)
        for columns, rows, per_face in tables
        for name in columns
        if could_be_labels(name, options) and (labels := _whole_numbers(columns[name], rows)) is not None
    ]
    names = [*content.columns, *content.face_columns]
    if options.labels and not found and any(could_be_labels(name, options) for name in names):
        raise P2VError(f"has labels in {options.labels} that are not one whole number per point")
    if not found and options.guess_labels and not options.labels:
        found = _last_unnamed(content)
    if found and all(np.array_equal(other.labels, found[0].labels) for other in found):  # type: ignore[arg-type]
        return found[0]
    return Parts(choices=[parts.column for parts in found] or names)


def _whole_numbers(column: np.ndarray | None, rows: int) -> np.ndarray | None:
    """A point whose label is missing is unlabelled."""
    if column is None or column.size != rows or column.dtype.kind not in "fiub":
        return None
    values = np.asarray(column, np.float64).ravel()
    known = values[~np.isnan(values)]
    if not len(known) or (np.abs(known) >= 2**31).any() or (known % 1).any():
        return None
    return np.nan_to_num(values, nan=UNLABELLED).astype(np.int32)


def _last_unnamed(content: Content) -> list[Parts]:
    """The last column, if it has few values and they come in patches, as parts do and intensities do not."""
    names = list(content.columns)
    if not names or not names[-1].isdecimal() or len(names) == 3:  # three more columns are a colour or a normal
        return []
    labels = _whole_numbers(content.columns[names[-1]], len(content.points))
    if labels is None or len(np.unique(labels)) > MAX_UNNAMED_PARTS:
        return []
    finite = np.flatnonzero(np.isfinite(content.points).all(1))
    some = np.random.default_rng(0).permutation(finite)[:512]
    distances = sum(np.square(axis[:, None] - axis) for axis in content.points[some].T.astype(np.float64))
    neighbors = np.argmin(distances + np.diag(np.full(len(some), np.inf)), 1) if len(some) else some
    shares = np.unique(labels[some], return_counts=True)[1] / max(len(some), 1)
    differing, by_chance = (labels[some] != labels[some[neighbors]]).sum(), (1 - shares @ shares) * len(some)
    # With few points of a second part, chance alone can make all of them differ from their neighbors.
    in_patches = differing <= 0.6 * by_chance + 8
    return [Parts(labels, column=f"column {names[-1]}")] if in_patches else []
