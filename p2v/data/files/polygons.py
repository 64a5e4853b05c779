"""Faces of any number of corners: from rows of text, and into triangles that cover the same surface."""

import numpy as np

from p2v.errors import P2VError, require

LACKS_VERTICES = "has faces that name vertices it lacks; export it again"


class Rows:
    """Lines of numbers, of any lengths, taken column by column."""

    def __init__(self, lines: list[str]) -> None:
        try:
            table = np.loadtxt(lines, ndmin=2, comments=None) if lines else np.zeros((0, 0))
            self.values, lengths = table.ravel(), np.full(len(table), table.shape[1])
        except ValueError:  # of differing lengths
            self.values = np.array(" ".join(lines).split(), np.float64)
            lengths = np.array([len(line.split()) for line in lines])
        self.ends = lengths.cumsum()
        self.cursor = self.ends - lengths

    @property
    def remaining(self) -> np.ndarray:
        return self.ends - self.cursor

    def column(self) -> np.ndarray:
        return self.values[self._advance(1)]

    def lists(self, sizes: np.ndarray) -> np.ndarray:
        """The next `sizes` values of each row, one row after another."""
        return self.values[np.repeat(self._advance(sizes) - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())]

    def _advance(self, sizes: np.ndarray | int) -> np.ndarray:
        """Returns where each row's cursor was."""
        before, self.cursor = self.cursor, self.cursor + sizes
        if (self.cursor > self.ends).any() or np.any(sizes < 0):
            raise P2VError("has a line with too few numbers, so it is cut short or damaged; copy it again")
        return before


def triangulate(points: np.ndarray, corners: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Triangles (F, 3), and the polygon that each stems from. `corners` holds one polygon after another."""
    corners, sizes = corners.astype(np.int64, copy=False), sizes.astype(np.int64, copy=False)
    if len(corners) and (corners.min() < 0 or corners.max() >= len(points)):
        raise P2VError(LACKS_VERTICES)
    if (sizes == 3).all():
        return corners.reshape(-1, 3), np.arange(len(sizes))
    starts = sizes.cumsum() - sizes
    triangles, owners = [np.zeros((0, 3), np.int64)], [np.zeros(0, np.int64)]
    for size in np.unique(sizes[sizes >= 3]):
        members = np.flatnonzero(sizes == size)
        polygons = corners[starts[members, None] + np.arange(size)]
        concave = _is_concave(points[polygons]) if size > 3 else np.zeros(len(members), bool)
        fan = [[0, corner, corner + 1] for corner in range(1, size - 1)]
        triangles.append(polygons[~concave][:, fan].reshape(-1, 3))
        owners.append(members[~concave].repeat(size - 2))
        for member, polygon in zip(members[concave], polygons[concave]):
            triangles.append(polygon[_cut_ears(points[polygon])])
            owners.append(np.full(len(triangles[-1]), member))
    return np.concatenate(triangles), np.concatenate(owners)


def _normals(outlines: np.ndarray) -> np.ndarray:
    spokes = outlines - outlines[..., :1, :]
    return np.cross(spokes, np.roll(spokes, -1, -2)).sum(-2)


def _is_concave(outlines: np.ndarray) -> np.ndarray:
    """Whether a fan from the first corner would fold over, and so cover what lies outside the polygon."""
    spokes = (outlines[:, 1:] - outlines[:, :1]).astype(np.float64)
    fan = np.cross(spokes[:, :-1], spokes[:, 1:])
    normals = fan.sum(1, keepdims=True)
    return ((fan * normals).sum(2) < -1e-9 * np.square(normals).sum(2)).any(1)


def _cut_ears(outline: np.ndarray) -> np.ndarray:
    earcut = require("mapbox_earcut", "formats", "Reading concave faces")
    outline = (outline - outline[0]).astype(np.float64)
    flat = np.delete(outline, np.abs(_normals(outline)).argmax(), 1)
    return earcut.triangulate_float64(np.ascontiguousarray(flat), np.array([len(flat)], np.uint32)).reshape(-1, 3)
