"""What a model must know about its data. It travels from the store into every checkpoint."""

import re
from dataclasses import dataclass, field

from p2v.data.files.options import POOL, FileOptions
from p2v.errors import P2VError


@dataclass(frozen=True)
class Schema:
    classes: list[str] = field(default_factory=list)
    parts: list[int] = field(default_factory=list)  # the label values, ascending
    class_parts: list[list[int]] = field(default_factory=list)  # per class, positions in `parts`
    up: str | None = None  # the files' up axis, which was turned to y. None: unknown, and left alone
    pool: int = POOL  # sampling chooses among this many points of a cloud
    benchmark: str | None = None  # set only if the data has the published sizes

    def assumptions(self) -> FileOptions:
        """Files of which nothing is known are taken to be like the training files."""
        return FileOptions(up=None if self.up == "y" else self.up, points=self.pool)

    def describe_assumed_up(self, usual: str | None = None) -> str:
        if usual and usual != self.up:
            return f"{usual}, as before (change it with --up)"
        return f"{self.up}, like the model's training files (change it with --up)" if self.up else "unknown"

    def check_up(self, up: str | None, name: str) -> None:
        """Shapes of unknown axis were never turned, so they match only others that were not."""
        if self.up is None and up in ("x", "z"):
            raise P2VError(
                f"The model was trained on files with no stated up axis, so there is nothing to turn {name} to, "
                f"which is {up}-up. Pass --up y if it stands like the training files, or train again with --up."
            )
        if self.up in ("x", "z") and up is None:
            raise P2VError(f"The model needs {self.up}-up files turned, and {name} was not. Pass its source folder.")


def plain_class(name: str) -> str:
    """`Night stand` is `night_stand`, but `A` is not `a`, nor `-1` `_1`."""
    return re.sub(r"(?<=\w)[ -](?=\w)", "_", name.casefold()) if len(name) > 1 else name
