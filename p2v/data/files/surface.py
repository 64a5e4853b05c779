"""Points on a mesh, spread by area. The order of its vertices and faces is immaterial."""

from typing import NamedTuple

import numpy as np

from p2v.data.files.ordering import fixed_draws, outward_order, sorted_order
from p2v.data.files.polygons import LACKS_VERTICES
from p2v.errors import P2VError

QUADRATURE_POINTS = 1 << 14


class Sample(NamedTuple):
    points: np.ndarray
    faces: np.ndarray  # the row of each point's face in the file
    corners: np.ndarray  # (N, 3) vertices,
    weights: np.ndarray  # and their shares in the point

    def nearest(self, per_vertex: np.ndarray) -> np.ndarray:
        return per_vertex[self.corners[np.arange(len(self.corners)), self.weights.argmax(1)]]

    def blended(self, per_vertex: np.ndarray) -> np.ndarray:
        return (per_vertex[self.corners] * self.weights[..., None]).sum(1)


def _distinct_faces(faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each distinct face's row and its corners, both in the order of the vertices."""
    corners = np.sort(faces, axis=1)
    order, is_new = sorted_order(corners.T)
    return order[is_new], corners[order[is_new]]


def _own_order(columns: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """An order of the vertices that turning does not change.

    Those of a washer are all alike but for their triangles, which are seldom symmetric. So the way they are joined
    pulls the center aside, and they go by their distance from it.
    """
    marks: np.ndarray = np.ones(columns.shape[1])
    for _ in range(2):  # whole numbers, which no rounding changes
        marks = np.bincount(faces.ravel(), (marks[faces].sum(1) ** 2 % 1009).repeat(3), len(marks)) % 1013
    centered = columns - columns.mean(1, keepdims=True)
    aside = centered @ marks / np.linalg.norm(marks + 1)
    return outward_order(centered, aside)


class Surface:
    def __init__(self, vertices: np.ndarray, faces: np.ndarray, aligned: bool) -> None:
        if faces.ndim != 2 or faces.shape[1] != 3 or faces.dtype.kind not in "iu":
            raise P2VError(f"has faces of shape {faces.shape}; save them as whole numbers of shape (faces, 3)")
        if faces.min() < 0 or faces.max() >= len(vertices):
            raise P2VError(LACKS_VERTICES)
        order, is_new = sorted_order(vertices.T)
        ranks = np.empty(len(order), np.int64)
        ranks[order], distinct = np.cumsum(is_new) - 1, order[is_new]
        if not aligned and len(distinct) > 1:
            columns = np.nan_to_num(vertices[distinct].T, posinf=0, neginf=0)
            own = _own_order(columns, _distinct_faces(ranks[faces])[1])
            ranks, distinct = np.argsort(own)[ranks], distinct[own]
        rows, ranked = _distinct_faces(ranks[faces])
        a, b, c = (vertices[corner] for corner in distinct[ranked].T)
        with np.errstate(all="ignore"):
            areas = np.nan_to_num(np.linalg.norm(np.cross(b - a, c - a), axis=1), posinf=0)
        if not areas.sum() > 0:
            raise P2VError("is a mesh with no area")
        self.rows, self.areas = rows[areas > 0], areas[areas > 0]  # each distinct face's row in the file
        self.vertices, self.faces, self.corners = vertices, faces, distinct[ranked[areas > 0]]
        self.face_centers = (a + b + c)[areas > 0] / 3

    def used_vertices(self) -> np.ndarray:
        return self.vertices[np.bincount(self.corners.ravel(), minlength=len(self.vertices)) > 0]

    def sample(self, count: int) -> Sample:
        along, u, v = fixed_draws(3, count)
        totals = self.areas.cumsum()
        faces = np.searchsorted(totals, (np.arange(count) + along) / count * totals[-1])
        points, weights = self._within(faces, u, v)
        return Sample(points, self.rows[faces], self.corners[faces], weights)

    def normals(self, sample: Sample) -> np.ndarray:
        """Of the sampled faces, by the order in which the file lists their corners."""
        a, b, c = (self.vertices[corner] for corner in self.faces[sample.faces].T)
        normals = np.cross(b - a, c - a)
        return normals / np.linalg.norm(normals, axis=1, keepdims=True)

    def quadrature(self) -> tuple[np.ndarray, np.ndarray]:
        """Points (3, N) and weights that give a mean over the surface far more exactly than a sample does."""
        counts = np.ceil(self.areas * (QUADRATURE_POINTS / self.areas.sum())).astype(np.int64)
        faces = np.arange(len(counts)).repeat(counts)
        number = np.arange(len(faces))
        within = number - (counts.cumsum() - counts)[faces]
        u = (within + faces * 2**0.5 % 1) / counts[faces]
        return self._within(faces, u, number * 0.6180339887498949 % 1)[0].T, (self.areas / counts)[faces]

    def _within(self, faces: np.ndarray, u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        a, b, c = (self.vertices[corner] for corner in self.corners[faces].T)
        weights = np.stack([1 - np.sqrt(u), np.sqrt(u) * (1 - v), np.sqrt(u) * v], 1)
        return a + weights[:, 1:2] * (b - a) + weights[:, 2:] * (c - a), weights
