"""Finding the label of each point among a file's columns or properties."""

import re
from collections.abc import Callable, Iterable

import numpy as np

from p2v.errors import P2VError

LABEL_NAMES = ["label", "labels", "part", "parts", "partid", "pid", "seg", "segment", "class", "classid"]
UNLABELLED = np.iinfo(np.int32).min
MAX_UNNAMED_PARTS = 64  # per file; more distinct values are a measurement, such as intensity


def plain_name(name: str) -> str:
    """`Scalar_Label` (CloudCompare's spelling) and `//X` become `label` and `x`."""
    return re.sub(r"[^a-z0-9]", "", name.lower()).removeprefix("scalar")


def as_labels(values: np.ndarray, points: np.ndarray, requested: str | None) -> np.ndarray | None:
    """Whole numbers, or None if the values are something else and nobody asked for them."""
    values = np.asarray(values).reshape(-1)
    if values.dtype.kind in "fiub" and len(values) == len(points):
        values = np.where(np.isfinite(points[:, :3]).all(1), values, 0)
        if (np.abs(values) < 2**31).all() and (values == np.round(values)).all():
            return values.astype(np.int32)
    if requested:
        raise P2VError(f"has labels in {requested} that are not one whole number per point")
    return None


def unnamed_labels(values: np.ndarray, points: np.ndarray) -> np.ndarray | None:
    """A table's last column, if it looks like labels."""
    return as_labels(values, points, None) if len(np.unique(values[: 1 << 16])) <= MAX_UNNAMED_PARTS else None


def find_labels(
    names: Iterable[str], fetch: Callable[[str], np.ndarray], points: np.ndarray, requested: str | None
) -> np.ndarray | None:
    known = {plain_name(name): name for name in names}
    for name in [plain_name(requested)] if requested else LABEL_NAMES:
        if name in known and (labels := as_labels(fetch(known[name]), points, requested)) is not None:
            return labels
    if requested:
        raise P2VError(f"has no property {requested} (it has {', '.join(known.values())})")
    return None
