"""A shape's own geometry, mesh or cloud, and how far points lie from it. NumPy only."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from p2v.geometry.boxes import blocks

SAMPLES = 1500
SMOOTH = 0.8  # the least cosine between the facets of one curved face
MAX_SLACK = 0.02  # as of a circle with 16 sides
LEAST_POINTS = 500  # fewer say too little about the surface between them, so only a copy coincides with them
FACING = 0.6  # the least cosine between two surfaces that are to count as one
SLIVER = 1e-4  # a narrower face owes its normal to rounding


class Probes(NamedTuple):
    """Points on a body."""

    points: np.ndarray
    normals: np.ndarray  # zero where unknown
    slack: np.ndarray  # how far off each may be, just from being meshed or sampled

    def moved(self, matrix: np.ndarray, shift: np.ndarray) -> "Probes":
        scale = np.linalg.norm(matrix[0])
        return Probes(self.points @ matrix.T + shift, self.normals @ matrix.T / scale, self.slack * scale)

    def at(self, rows: np.ndarray | slice) -> "Probes":
        return Probes(*(column[rows] for column in self))


@dataclass
class Body:
    """About the unit sphere in size. A cloud has no faces, and acts as triangles that have shrunk to points."""

    points: np.ndarray
    faces: np.ndarray
    millimetres: float  # in one unit of the points

    @cached_property
    def corners(self) -> np.ndarray:
        """(F, 3, 3)."""
        faces = self.faces if len(self.faces) else np.arange(len(self.points))[:, None].repeat(3, 1)
        return self.points.astype(np.float64)[faces]

    @cached_property
    def _crossed(self) -> np.ndarray:
        a, b, c = self.corners.swapaxes(0, 1)
        return np.cross(b - a, c - a)

    @cached_property
    def shares(self) -> np.ndarray:
        areas = _length(self._crossed) if len(self.faces) else np.ones(len(self.points))
        return areas / areas.sum()

    @cached_property
    def normals(self) -> np.ndarray:
        areas, longest = _length(self._crossed), _length(self.corners - np.roll(self.corners, 1, 1)).max(1)
        return self._crossed / np.where(areas > SLIVER * longest, areas, np.inf)[:, None]

    @cached_property
    def center(self) -> np.ndarray:
        return self.shares @ self.corners.mean(1)

    @cached_property
    def covariance(self) -> np.ndarray:
        """Exact, over the whole surface."""
        if not len(self.faces):
            return np.cov(self.points.T, bias=True)
        middles = ((self.corners + np.roll(self.corners, 1, 1)) / 2 - self.center).reshape(-1, 3)
        return (middles.T * self.shares.repeat(3) / 3) @ middles

    @property
    def size(self) -> float:
        """In millimetres: the root mean square of the distance from its center."""
        return float(np.sqrt(np.trace(self.covariance)) * self.millimetres)

    @cached_property
    def gap(self) -> float:
        """How far a cloud's surface may lie from its nearest point. A mesh has no gaps."""
        if len(self.faces):
            return 0.0
        points = self.corners[:, 0]
        squares = _dot(points[:256], points[:256])[:, None] + _dot(points, points) - 2 * points[:256] @ points.T
        return float(np.sqrt(np.median(np.partition(squares, 12)[:, 12])))

    @cached_property
    def slack(self) -> np.ndarray:
        """(F,) how far each facet may lie from the curved face that it stands for."""
        if self.gap:
            return np.full(len(self.points), self.gap * (len(self.points) >= LEAST_POINTS))
        ends = np.sort(np.stack([self.faces, np.roll(self.faces, 1, 1)], 2).reshape(-1, 2).astype(np.int64), 1)
        order = np.argsort(keys := ends[:, 0] * len(self.points) + ends[:, 1])
        shared = np.flatnonzero(np.diff(keys[order]) == 0)
        edges = np.stack([order[shared], order[shared + 1]])
        cosines = np.abs(_dot(*self.normals[edges // 3])).clip(0, 1)
        lengths = _length(np.subtract(*self.points[ends[edges[0]].T]))
        # A chord lies an eighth of its length times its angle below the arc. A flat face beside a fillet does not.
        widths = (_length(self._crossed)[edges // 3] / lengths.clip(1e-12)).min(0)
        angles = np.where(cosines > SMOOTH, np.arccos(cosines), 0)

        def most_at_points(values: np.ndarray) -> np.ndarray:
            most = np.zeros(len(self.points))
            np.maximum.at(most, ends[edges[0]].ravel(), values.repeat(2))
            return most

        # One crease alone is a groove or a bend. A curve goes on across the facets beside it.
        onward = most_at_points(angles)[self.faces[edges // 3, (edges + 1) % 3]].max(0)
        at_points = most_at_points((widths * np.minimum(angles, 2 * onward) / 8).clip(0, MAX_SLACK))
        return at_points[self.faces].max(1)

    def _probes(self, faces: np.ndarray, weights: np.ndarray) -> Probes:
        return Probes(np.einsum("pc,pcx->px", weights, self.corners[faces]), self.normals[faces], self.slack[faces])

    def sample(self, count: int = SAMPLES, among: np.ndarray | bool = True) -> Probes:
        """By area, in no order."""
        draws = np.random.default_rng(0)
        totals = (self.shares * among).cumsum()
        faces = np.searchsorted(totals, (draws.permutation(count) + 0.5) / count * totals[-1])
        return self._probes(faces, draws.dirichlet([1, 1, 1], count))

    @cached_property
    def details(self) -> Probes:
        """The centers of all faces, thinned where many are alike, so that no small hole goes unseen."""
        cells = np.column_stack([self.corners.mean(1) * 30, np.abs(self.normals) * 1.5]).round().astype(np.int64)
        faces = np.unique(cells @ 256 ** np.arange(6), return_index=True)[1]
        return self._probes(np.random.default_rng(0).permutation(faces), np.full((len(faces), 3), 1 / 3))

    @cached_property
    def _boxes(self) -> tuple[np.ndarray, np.ndarray]:
        a, b, c = self.corners.swapaxes(0, 1)
        return np.minimum(np.minimum(a, b), c), np.maximum(np.maximum(a, b), c)

    def closest(self, probes: Probes, reach: float) -> tuple[np.ndarray, np.ndarray]:
        """For each probe, the step to the closest face within reach that faces its way, and that face or -1."""
        points, lows, highs = probes.points, self._boxes[0] - reach, self._boxes[1] + reach
        levels, is_blind = _dot(self.normals, self.corners[:, 0]), _length(probes.normals) == 0
        pairs = [np.zeros((2, 0), int)]
        for rows, faces in blocks(points, lows, highs, 1 << 15):
            if len(self.faces):
                normals = self.normals[faces].T
                near = np.abs(points[rows] @ normals - levels[faces]) <= reach
                near &= (np.abs(probes.normals[rows] @ normals) > FACING) | is_blind[rows, None]
            else:
                near = np.ones((len(rows), len(faces)), bool)
            for along, low, high in zip(points[rows].T, lows[faces].T, highs[faces].T):
                near &= (along[:, None] >= low) & (along[:, None] <= high)
            ours, theirs = near.nonzero()
            pairs.append(np.stack([rows[ours], faces[theirs]]))
        rows, faces = np.concatenate(pairs, 1)
        corners = self.corners[faces] - points[rows, None]
        steps = _to_triangles(corners, self.normals[faces]) if len(self.faces) else corners[:, 0]
        squares, least = _dot(steps, steps), np.full(len(points), reach**2)
        np.minimum.at(least, rows, squares)
        wins = squares == least[rows]
        found, closest = np.zeros_like(points), np.full(len(points), -1)
        found[rows[wins]], closest[rows[wins]] = steps[wins], faces[wins]
        return found, closest

    def excess(self, probes: Probes, reach: float) -> np.ndarray:
        """How much farther each probe lies than meshing explains. Beyond `reach`, it may come out infinite."""
        steps, faces = self.closest(probes, reach + self.slack.max() + probes.slack.max())
        return np.where(faces < 0, np.inf, _length(steps) - np.maximum(self.slack[faces], probes.slack))


def _to_triangles(corners: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """(N, 3) the points of triangles (N, 3, 3) that are closest to the origin."""
    edges = np.roll(corners, -1, 1) - corners
    on_edges = corners + edges * (-_dot(corners, edges) / _dot(edges, edges).clip(1e-300)).clip(0, 1)[..., None]
    on_edge = on_edges[np.arange(len(corners)), _dot(on_edges, on_edges).argmin(1)]
    is_above = _dot(np.cross(corners, edges), normals[:, None]).min(1) > 0
    on_plane = normals * _dot(normals, corners[:, 0])[:, None]
    return np.where(is_above[:, None], on_plane, on_edge)


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...x,...x->...", a, b)


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(_dot(vectors, vectors))
