"""Points on a mesh, spread by area. The order of its vertices and faces is immaterial."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from p2v.data.files.ordering import fixed_draws, outward_order, sorted_order
from p2v.data.files.polygons import LACKS_VERTICES
from p2v.data.files.signatures import stride_for
from p2v.errors import P2VError

QUADRATURE_POINTS = 1 << 14
PIECE = 1 << 12  # faces


class Sample(NamedTuple):
    points: np.ndarray
    faces: np.ndarray  # the row of each point's face in the file
    corners: np.ndarray  # (N, 3) vertices,
    weights: np.ndarray  # and their shares in the point

    def nearest(self, per_vertex: np.ndarray) -> np.ndarray:
        return per_vertex[self.corners[np.arange(len(self.corners)), self.weights.argmax(1)]]

    def blended(self, per_vertex: np.ndarray) -> np.ndarray:
        return (per_vertex[self.corners] * self.weights[..., None]).sum(1)


def _distinct_faces(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each distinct face's row and its corners (3, F), both in the order of the vertices."""
    a, b, c = corners
    least, most = np.minimum(np.minimum(a, b), c), np.maximum(np.maximum(a, b), c)
    middle = a + b + c - least - most
    order, is_new = sorted_order([least << 32 | middle, most])
    rows = order[is_new]
    return rows, np.stack([least[rows], middle[rows], most[rows]])


def _own_order(columns: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """An order of the vertices that turning does not change.

    Those of a washer are all alike but for their triangles, which are seldom symmetric. So the way they are joined
    pulls the center aside, and they go by their distance from it.
    """
    marks = np.ones(columns.shape[1], np.int64)
    for _ in range(2):  # whole numbers, which no rounding changes
        of_faces = (marks[corners].sum(0) ** 2 % 1009).astype(np.float64)
        marks = np.sum([np.bincount(corner, of_faces, len(marks)) for corner in corners], 0).astype(np.int64) % 1013
    centered = columns - columns.mean(1, keepdims=True)
    aside = centered @ marks / np.linalg.norm(marks + 1)
    return outward_order(centered, aside)


def _merged(vertices: np.ndarray, faces: np.ndarray, aligned: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the distinct vertices in canonical order, and each face's corners (3, F) as places among those."""
    order, is_new = sorted_order(vertices.T)
    places = np.empty(len(order), np.int64)
    places[order] = is_new.cumsum() - 1
    distinct, corners = order[is_new], places.take(faces.T)
    if aligned or len(distinct) == 1:
        return distinct, corners
    columns = np.nan_to_num(vertices.take(distinct, 0).T, posinf=0, neginf=0)
    own = _own_order(columns, _distinct_faces(corners)[1])
    return distinct[own], np.argsort(own).take(corners)


class Surface:
    def __init__(self, vertices: np.ndarray, faces: np.ndarray, aligned: bool) -> None:
        if faces.ndim != 2 or faces.shape[1] != 3 or faces.dtype.kind not in "iu":
            raise P2VError(f"has faces of shape {faces.shape}; save them as whole numbers of shape (faces, 3)")
        if faces.min() < 0 or faces.max() >= len(vertices):
            raise P2VError(LACKS_VERTICES)
        self.file_faces, self.file_vertices = faces, vertices
        self.vertex_rows, corners = _merged(vertices, faces.astype(np.int64, copy=False), aligned)
        self.vertices = vertices.take(self.vertex_rows, 0)
        self.face_rows, self.corners = _distinct_faces(corners)
        with np.errstate(all="ignore"):
            crossed = (np.cross(b - a, c - a) for a, b, c in self._triangles(self.corners))
            areas = [np.sqrt(np.square(rows) @ np.ones(3)) for rows in crossed]
        self.areas = np.nan_to_num(np.concatenate(areas), posinf=0)
        if not (has_area := self.areas > 0).any():
            raise P2VError("is a mesh with no area")
        if not has_area.all():
            self.face_rows, self.areas = self.face_rows[has_area], self.areas[has_area]
            self.corners = self.corners[:, has_area]

    def _triangles(self, corners: np.ndarray) -> Iterator[np.ndarray]:
        """(3, faces, 3) coordinates, in pieces that fit the cache."""
        for start in range(0, corners.shape[1], PIECE):
            yield self.vertices.take(corners[:, start : start + PIECE], 0)

    def face_centers(self) -> np.ndarray:
        return np.concatenate([(a + b + c) / 3 for a, b, c in self._triangles(self.corners)])

    def mesh(self) -> tuple[np.ndarray, np.ndarray]:
        """The vertices that a face uses, and the faces (F, 3)."""
        is_used = np.zeros(len(self.vertices), bool)
        is_used[self.corners] = True
        if is_used.all():
            return self.vertices, self.corners.T
        return self.vertices[is_used], (is_used.cumsum() - 1)[self.corners.T]

    def sample(self, count: int) -> Sample:
        along, u, v = fixed_draws(3, count)
        totals = self.areas.cumsum()
        faces = np.searchsorted(totals, (np.arange(count) + along) / count * totals[-1])
        weights = _corner_weights(u, v)
        corners = self.vertex_rows[self.corners[:, faces].T]
        return Sample(self._within(faces, weights), self.face_rows[faces], corners, weights)

    def normals(self, sample: Sample) -> np.ndarray:
        """Of the sampled faces, by the order in which the file lists their corners."""
        a, b, c = (self.file_vertices[corner] for corner in self.file_faces[sample.faces].T)
        normals = np.cross(b - a, c - a)
        return normals / np.linalg.norm(normals, axis=1, keepdims=True)

    def quadrature(self) -> tuple[np.ndarray, np.ndarray]:
        """Points (3, N) and weights that give a mean over the surface far more exactly than a sample does."""
        counts = np.ceil(self.areas * (QUADRATURE_POINTS / self.areas.sum())).astype(np.int64)
        faces = np.arange(len(counts)).repeat(counts)
        number = np.arange(0, len(faces), stride_for(len(faces)))
        faces = faces[number]
        within = number - (counts.cumsum() - counts)[faces]
        u = (within + _fraction(faces * 2**0.5)) / counts[faces]
        weights = _corner_weights(u, _fraction(number * 0.6180339887498949))
        return self._within(faces, weights).T, self.areas[faces] / counts[faces]

    def _within(self, faces: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """(N, 3) points on these faces."""
        pieces = zip(self._triangles(self.corners.take(faces, 1)), np.split(weights, range(PIECE, len(faces), PIECE)))
        return np.concatenate([a + w[:, 1:2] * (b - a) + w[:, 2:] * (c - a) for (a, b, c), w in pieces])


def _corner_weights(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """(N, 3): the shares of a triangle's corners in evenly spread points, from two uniform numbers each."""
    root = np.sqrt(u)
    return np.stack([1 - root, root * (1 - v), root * v], 1)


def _fraction(numbers: np.ndarray) -> np.ndarray:
    return numbers - np.floor(numbers)  # many times faster than % 1
