"""What a file holds, in the one form that every reader gives."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from p2v.errors import P2VError

CUT_SHORT = "is cut short; copy it again"
COULD_BE_NUMBERED = (
    "has a first column that could be x, or a number, label or time; say which, as in --columns id,x,y,z"
)


class NoShape(P2VError):
    """The file is something else, such as a list or a note, and not a damaged cloud."""


@dataclass
class Content:
    points: np.ndarray  # (N, 3)
    # Other values per point, or None for a column that nothing needs. Unnamed ones go by their number.
    columns: Mapping[str, Any] = field(default_factory=dict)
    faces: np.ndarray | None = None  # (F, 3)
    face_columns: Mapping[str, Any] = field(default_factory=dict)
    invalid: dict[str, np.ndarray] = field(default_factory=dict)  # points that the format itself rules out, by reason
    in_degrees: bool = False  # x and y are longitude and latitude
    height_scale: float = 1.0  # gives z the unit of x and y, or metres if those are degrees
    metres: float | None = None  # the unit, if the format states it
    source: str = ""  # which columns are the points, where the file does not say


def plain_name(name: str) -> str:
    """`Scalar_Label` (CloudCompare's spelling) and `//X` become `label` and `x`."""
    return re.sub(r"[^a-z0-9]", "", name.lower()).removeprefix("scalar")


_METRIC = [
    re.compile(rf"(p|pos|position|point|coord)?{axis}(coord|coordinate|pos|m|mm|cm)?|points{number}|{names}")
    for number, (axis, names) in enumerate(
        [("x", "easting"), ("y", "northing"), ("z", "elevation|height|alt|altitude")]
    )
]
_GEOGRAPHIC = [re.compile("lon|long|lng|longitude"), re.compile("lat|latitude"), _METRIC[2]]


def find_axes(names: list[str]) -> tuple[list[int], bool] | None:
    """Which of the names are the coordinates, and whether those are in degrees."""
    plain = [plain_name(name) for name in names]
    if any(plain.count(axis) > 1 for axis in "xyz"):
        raise P2VError("names two columns alike; keep one each of x, y and z")
    for patterns in (_METRIC, _GEOGRAPHIC):
        found = [[number for number, name in enumerate(plain) if pattern.fullmatch(name)] for pattern in patterns]
        if all(found):
            axes = [min(numbers, key=lambda number: len(plain[number])) for numbers in found]
            return axes, patterns is _GEOGRAPHIC
    return None


def from_columns(columns: Mapping[str, Any]) -> Content:
    """For files that name their columns."""
    names = list(columns)
    if (found := find_axes(names)) is None:
        raise P2VError(f"has no columns named x, y and z (it has {', '.join(names[:8])})")
    axes, in_degrees = found
    points = np.stack([np.ravel(columns[names[axis]]) for axis in axes], 1)
    others = {name: columns[name] for number, name in enumerate(names) if number not in axes}
    return Content(points, others, in_degrees=in_degrees)


def stated_names(columns: str, width: int) -> list[str]:
    """The names that --columns gives to a table of this width."""
    names = [name.strip() for name in columns.split(",")]
    if find_axes(names) is None:
        raise P2VError(f"cannot be read with --columns {columns}, which must name x, y and z")
    if len(names) > width:
        raise P2VError(f"has {width} columns, and --columns names {len(names)}")
    return names


def are_coordinates(columns: np.ndarray) -> bool:
    """Whether these are three columns that all have fractions."""
    with np.errstate(invalid="ignore"):
        return columns.shape[1] == 3 and bool((columns % 1 > 0).any(0).all())


def check_first_column(column: np.ndarray) -> None:
    """For a column before three that could be the point. Whole numbers or times there are hardly x."""
    with np.errstate(invalid="ignore"):
        if not (column % 1 > 0).any() or np.nanmin(column) > 1e8:
            raise P2VError(COULD_BE_NUMBERED)
