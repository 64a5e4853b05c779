"""What can be said about files. Every command that reads files takes these options, and so does Python."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from p2v.errors import P2VError

POOL = 8192  # points kept of a shape, unless told otherwise
MIN_POINTS = 32
MAX_POINTS = 200_000_000
MAX_POOL = 1 << 20
METRES = {"mm": 0.001, "cm": 0.01, "m": 1.0, "in": 0.0254, "ft": 0.3048}
_SYNONYMS = {**dict.fromkeys(("color", "colors", "colours", "rgb"), "colour"), "normal": "normals"}


@dataclass(frozen=True)
class FileOptions:
    """None means that nothing was said. Who says it decides: the user, then the files' layout, then the model."""

    up: str | None = None
    aligned: bool | None = None  # the shapes also face one way
    units: str | None = None  # with these, real size is an input
    use: str | None = None  # further inputs per point, as in "colour,normals"
    columns: str | None = None  # names for a table without a header, as in "id,x,y,z"
    labels: str | None = None  # the column with a part label per point, by name or number
    points: int | None = None
    guess_labels: bool | None = None  # a segmenter's files may have their labels in a last, unnamed column

    def __post_init__(self) -> None:
        if self.up not in (None, "x", "y", "z"):
            raise P2VError(f"The up axis is x, y or z, not {self.up}.")
        if self.units is not None and self.units not in METRES:
            raise P2VError(f"--units is one of {', '.join(METRES)}, not {self.units}.")
        if self.use:  # one spelling and one order, so that equal requests are equal
            names = {name.strip().lower() for name in self.use.split(",")} - {""}
            object.__setattr__(self, "use", ",".join(sorted({_SYNONYMS.get(name, name) for name in names})))
        if self.points is not None and not MIN_POINTS <= self.points <= MAX_POOL:
            raise P2VError(f"--points must lie between {MIN_POINTS} and {MAX_POOL:,}.")

    @property
    def pool(self) -> int:
        return self.points or POOL

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self.use.split(",")) if self.use else ()

    @property
    def orientation(self) -> str:
        """What may be taken for granted about how the shapes lie."""
        return "aligned" if self.aligned else "upright" if self.up else "any"

    def said(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def or_else(self, *weaker: "FileOptions") -> "FileOptions":
        """These options, with what they leave open taken from the first of the others that says it."""
        said = {name: value for options in (*reversed(weaker), self) for name, value in options.said().items()}
        return dataclasses.replace(self, **said)


NOTHING = FileOptions()


def check_limit(count: int) -> None:
    if count > MAX_POINTS:
        raise P2VError(f"has {count:,} points, and the limit is {MAX_POINTS:,}; split or thin it")
