"""A sketch gathers simple solids, each a skin over rings of corners, and samples the surface that they leave."""

import functools
import math
import random
from collections.abc import Sequence

import numpy as np

Vector = Sequence[float] | np.ndarray

PARTS = ("top", "leg", "back", "arm", "body", "handle", "shade", "base", "wing", "tail")
ROUND = 20  # sides
VARIATION = 0.2  # of a dimension's range, among the variants of a design
# Turns that lay a solid's own axis, y, along x, y or z.
ALONG = np.array([[[0, 1, 0], [0, 0, 1], [1, 0, 0]], np.eye(3), [[0, 0, 1], [1, 0, 0], [0, 1, 0]]])


def turn(axis: int, angle: float) -> np.ndarray:
    cos, sin = math.cos(angle), math.sin(angle)
    return ALONG[axis] @ np.array([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]]) @ ALONG[axis].T


@functools.cache
def _polygon(sides: int) -> np.ndarray:
    """(sides + 1, 3): a closed ring around y, whose sides touch the unit circle."""
    angles = (np.arange(sides + 1) + 0.5) * math.tau / sides
    return np.stack([np.cos(angles), 0 * angles, np.sin(angles)], 1) / math.cos(math.pi / sides)


@functools.cache
def _walls(sides: int) -> np.ndarray:
    """(sides + 2, 3): the outward normals of the prism over that ring."""
    ring = _polygon(sides)
    return np.concatenate([(ring[1:] + ring[:-1]) / 2, [[0, 1, 0], [0, -1, 0]]])


class Sketch:
    """The `design` settles every choice. Its variants differ a little in each dimension."""

    def __init__(self, design: str, variant: int) -> None:
        self._design, self._variant = random.Random(design), random.Random(f"{design} {variant}")
        self._skins: list[tuple[np.ndarray, int]] = []  # rings (R, sides + 1, 3), and the part
        self._prisms: dict[int, tuple[np.ndarray, np.ndarray, int]] = {}  # by skin: matrix, center, sides
        self._cuts: list[int] = []

    def between(self, low: float, high: float) -> float:
        share = self._design.random() + self._variant.gauss(0, VARIATION)
        return low + (high - low) * abs(1 - abs(1 - abs(share)))  # reflected into 0 to 1

    def scale(self, low: float, high: float) -> float:
        """Small values are as likely as large ones."""
        return math.exp(self.between(math.log(low), math.log(high)))

    def maybe(self, chance: float = 0.5) -> bool:
        return self._design.random() < chance

    def one_of[Option](self, *options: Option) -> Option:
        return self._design.choice(options)

    def count(self, least: int, most: int) -> int:
        return self._design.randint(least, most)

    def lathe(
        self,
        part: str,
        center: Vector,
        heights: Vector,
        radii: Vector,
        matrix: np.ndarray = ALONG[1],
        sides: int = ROUND,
    ) -> None:
        """A profile turned about y, then mapped by the matrix."""
        rings = _polygon(sides) * np.array(radii)[:, None, None]
        rings[..., 1] = np.array(heights)[:, None]
        self._skins.append((rings @ matrix.T + center, PARTS.index(part)))

    def prism(
        self, part: str, center: Vector, size: Vector, sides: int = 4, axis: int = 1, tilt: np.ndarray = ALONG[1]
    ) -> None:
        """A box or, with other `sides`, a wedge, nut or cylinder along the axis."""
        matrix = tilt @ (np.array(size)[:, None] / 2 * ALONG[axis])
        self._prisms[len(self._skins)] = matrix, np.array(center), sides
        self.lathe(part, center, [-1, -1, 1, 1], [0, 1, 1, 0], matrix, sides)

    def cut(self, center: Vector, size: Vector, sides: int = 4, axis: int = 1, tilt: np.ndarray = ALONG[1]) -> None:
        """Take a prism out of the other prisms."""
        self._cuts.append(len(self._skins))
        self.prism("base", center, size, sides, axis, tilt)

    def ball(self, part: str, center: Vector, size: Vector) -> None:
        angles = np.linspace(0, math.pi, 9)
        self.lathe(part, center, np.cos(angles), np.sin(angles), np.diag(size) / 2, 12)

    def tube(self, part: str, path: Sequence[Vector] | np.ndarray, first: float, last: float) -> None:
        """Along a path, with a radius that goes from `first` to `last`."""
        spine = np.array(path, float)
        steps = np.diff(spine, axis=0)
        ahead = np.concatenate([steps[:1], steps[1:] + steps[:-1], steps[-1:]])
        side = _cross(ahead, np.array([[0.13, 0.07, 1]]))
        frames = np.stack([side, ahead, _cross(side, ahead)], 1)
        frames *= np.linspace(first, last, len(spine))[:, None, None] / (_length(frames)[..., None] + 1e-12)
        self._skins.append((_polygon(8) @ frames + spine[:, None], PARTS.index(part)))

    def surface(self, count: int, draws: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Points (count, 3), even by area and in no order, and their parts."""
        quads = [np.stack([r[:-1, :-1], r[:-1, 1:], r[1:, :-1], r[1:, 1:]]).reshape(4, -1, 3) for r, _ in self._skins]
        skins = np.repeat(np.arange(len(quads)), [corners.shape[1] for corners in quads])
        a, b, c, d = np.concatenate(quads, 1)
        origins = np.concatenate([a, d])  # of two triangles each
        firsts, seconds = np.concatenate([b, b]) - origins, np.concatenate([c, c]) - origins
        areas, skins = _length(_cross(firsts, seconds)), np.tile(skins, 2)
        points, owners = np.zeros((0, 3)), np.zeros(0, int)
        while len(points) < count:
            drawn = count * (2 if self._cuts else 1)
            faces = draws.permutation(np.repeat(np.arange(len(areas)), draws.multinomial(drawn, areas / areas.sum())))
            u, v = draws.random((2, drawn, 1))
            new = origins[faces] + np.sqrt(u) * (v * firsts[faces] + (1 - v) * seconds[faces])
            left = self._left_by_cuts(new, skins[faces]) if self._cuts else slice(None)
            points, owners = np.concatenate([points, new[left]]), np.concatenate([owners, skins[faces][left]])
        return points[:count], np.array([part for _, part in self._skins])[owners[:count]]

    def _left_by_cuts(self, points: np.ndarray, owners: np.ndarray) -> np.ndarray:
        in_cut, in_solid = np.zeros((2, len(points)), bool)
        for skin, (matrix, center, sides) in self._prisms.items():
            walls = _walls(sides) @ np.linalg.inv(matrix)
            inside = (walls @ points.T < 1 + (walls @ center)[:, None]).all(0) & (owners != skin)
            (in_cut if skin in self._cuts else in_solid)[inside] = True
        return ~in_cut & (in_solid == np.isin(owners, self._cuts))


def _cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Several times faster than NumPy's on few rows."""
    return a[:, [1, 2, 0]] * b[:, [2, 0, 1]] - a[:, [2, 0, 1]] * b[:, [1, 2, 0]]


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(vectors) @ np.ones(3))
