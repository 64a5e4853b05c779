"""What can be said about files. Every command that reads files takes these options, and so does Python."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from p2v.errors import P2VError

POOL = 8192  # points kept of a shape, unless told otherwise
MIN_POINTS = 32
MAX_POINTS = 200_000_000
MAX_POOL = 1 << 20


@dataclass(frozen=True)
class FileOptions:
    """None means that nothing was said. Who says it decides: the user, then the files' layout, then the model."""

    up: str | None = None
    columns: str | None = None  # names for a table without a header, as in "id,x,y,z"
    labels: str | None = None  # the column with a part label per point, by name or number
    points: int | None = None
    guess_labels: bool | None = None  # a segmenter's files may have their labels in a last, unnamed column

    def __post_init__(self) -> None:
        if self.up not in (None, "x", "y", "z"):
            raise P2VError(f"The up axis is x, y or z, not {self.up}.")
        if self.points is not None and not MIN_POINTS <= self.points <= MAX_POOL:
            raise P2VError(f"--points must lie between {MIN_POINTS} and {MAX_POOL:,}.")

    @property
    def pool(self) -> int:
        return self.points or POOL

    def said(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def or_else(self, *weaker: "FileOptions") -> "FileOptions":
        """These options, with what they leave open taken from the first of the others that says it."""
        said = {name: value for options in (*reversed(weaker), self) for name, value in options.said().items()}
        return dataclasses.replace(self, **said)


def check_limit(count: int) -> None:
    if count > MAX_POINTS:
        raise P2VError(f"has {count:,} points, and the limit is {MAX_POINTS:,}; split or thin it")
