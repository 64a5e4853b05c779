"""What a model must know about its data. It travels from the store into every checkpoint."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from p2v.data.files.options import POOL, FileOptions
from p2v.errors import P2VError

SIZE_MARGIN = 2
_ADDED_IN_VERSION_2 = ("orientation", "units", "log_size", "use", "value_moments", "numbers")


@dataclass(frozen=True)
class Schema:
    classes: list[str] = field(default_factory=list)
    parts: list[int] = field(default_factory=list)  # the label values, ascending
    class_parts: list[list[int]] = field(default_factory=list)  # per class, positions in `parts`
    up: str | None = None  # the files' up axis, which was turned to y. None: unknown, and left alone
    pool: int = POOL  # sampling chooses among this many points of a cloud
    benchmark: str | None = None  # set only if the data has the published sizes
    # Or "upright", facing any way, or "any". A model that has learned all three is "open": its files decide.
    orientation: str = "aligned"
    units: str | None = None  # of the files, if real size is an input
    log_size: list[float] = field(default_factory=list)  # of the radius in metres: mean, deviation, least, most
    use: list[str] = field(default_factory=list)  # further inputs per point
    value_moments: list[list[float]] = field(default_factory=list)  # the mean and deviation of each of their numbers
    label_column: str | None = None  # the --labels of the training files, or the column of their table
    numbers: dict[str, float] = field(default_factory=dict)  # how a regression's targets are scaled

    @property
    def needs_posing(self) -> bool:
        return self.orientation in ("upright", "any")

    def settled(self, orientation: str, up: str | None = None) -> "Schema":
        """For files that lie like this. Only an open orientation gives way: it was learned with y up."""
        return replace(self, orientation=orientation, up=up or "y") if self.orientation == "open" else self

    def essentials(self) -> dict[str, Any]:
        """For a fingerprint, which must stay that of format version 1 for data that it could describe."""
        optional = {key: value for key, value in vars(Schema()).items() if key in _ADDED_IN_VERSION_2}
        facts = {key: value for key, value in vars(self).items() if key != "label_column"}
        return {key: value for key, value in facts.items() if (key, value) not in optional.items()}

    def requirements(self) -> FileOptions:
        """How files must be read for this model, whatever is said about them."""
        aligned = None if self.orientation == "open" else self.orientation == "aligned"
        return FileOptions(aligned=aligned, use=",".join(self.use))

    def assumptions(self) -> FileOptions:
        """Files of which nothing is known are taken to be like the training files."""
        return FileOptions(up=None if self.up == "y" else self.up, units=self.units, points=self.pool)

    def describe_reading(self, said: FileOptions) -> list[str]:
        """What is taken for granted about files, when only this much is said about them."""
        like_training = "like the model's training files"
        up = said.up or (f"{self.up}, {like_training} (change it with --up)" if self.up else "unknown")
        lies_any_way = self.settled(said.orientation).orientation == "any"
        lines = ["Orientation: any." if lies_any_way else f"Up axis: {up}."]
        if said.units and not self.units:
            lines.append(f"Units: {said.units} (this model itself sees shape, not size).")
        if self.units and not said.units:
            lines.append(
                f"Units: {self.units}, {like_training}, unless a file states its own (change them with --units)."
            )
        return lines

    def remark_on_sizes(self, names: list[str], metres: list[float]) -> str:
        """Empty unless some shapes are far outside the sizes that the model has seen."""
        least, most = (math.exp(value) for value in self.log_size[2:] or (0, 0))
        odd = [(name, size) for name, size in zip(names, metres) if not least / SIZE_MARGIN < size < most * SIZE_MARGIN]
        if not self.units or not odd:
            return ""
        (name, size), others = odd[0], f" and {len(odd) - 1:,} more are" if odd[1:] else " is"
        return (
            f"{name} ({2 * size:.3g} m across){others} far outside the sizes that the model has seen "
            f"({2 * least:.3g} to {2 * most:.3g} m). Check --units."
        )

    def check_up(self, up: str | None, name: str) -> None:
        """Shapes of unknown axis were never turned, so they match only others that were not."""
        if self.orientation in ("any", "open"):
            return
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
