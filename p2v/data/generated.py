"""Made-up furniture, tableware and aircraft with part labels, for the demo and the tests.

Proportions, optional parts, heading, noise and a hidden side all vary, and several classes share
their parts, so that a few labels are not enough to tell them apart.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from p2v.progress import track

Vector = tuple[float, float, float]
PARTS = ("top", "leg", "back", "arm", "body", "handle", "shade", "base", "wing", "tail")


class _Sketch:
    def __init__(self, random: np.random.Generator) -> None:
        self.random, self.between = random, random.uniform
        self.surfaces: list[tuple[np.ndarray, float, int]] = []  # points, area, part

    def maybe(self, chance: float = 0.5) -> bool:
        return self.random.random() < chance

    def box(self, part: str, center: Vector, size: Vector) -> None:
        sides = np.prod(size) / np.array(size)
        points = self.between(-0.5, 0.5, (512, 3))
        points[np.arange(512), self.random.choice(3, 512, p=sides / sides.sum())] = self.random.choice([-0.5, 0.5], 512)
        self.surfaces.append((points * size + center, 2 * sides.sum(), PARTS.index(part)))

    def lathe(self, part: str, center: Vector, heights: list[float], radii: list[float], lying: bool = False) -> None:
        """A profile turned about the vertical axis or, `lying`, about z."""
        areas = np.pi * np.hypot(np.diff(heights), np.diff(radii)) * (np.array(radii[1:]) + radii[:-1])
        along = self.random.choice(len(areas), 1024, p=areas / areas.sum()) + self.random.random(1024)
        height, radius = (np.interp(along, range(len(heights)), values) for values in (heights, radii))
        angle = self.between(0, 2 * np.pi, 1024)
        points = np.stack([radius * np.cos(angle), height, radius * np.sin(angle)], 1)
        self.surfaces.append((points[:, [0, 2, 1] if lying else [0, 1, 2]] + center, areas.sum(), PARTS.index(part)))

    def handle(self, x: float, y: float, radius: float) -> None:
        angle = self.between(-np.pi / 2, np.pi / 2, 256)
        arc = np.stack([x + radius * np.cos(angle), y + radius * np.sin(angle), 0 * angle], 1)
        self.surfaces.append((arc + self.random.normal(0, 0.015, arc.shape), radius, PARTS.index("handle")))

    def legs(self, width: float, depth: float, height: float) -> None:
        style, thick = self.random.random(), self.between(0.04, 0.1)
        if style < 0.2:
            self.lathe("leg", (0, 0, 0), [0, 0.04, height], [min(width, depth) / 2, thick, thick])
            return
        for x in (-0.45 * width, 0.45 * width):
            for z in [0.0] if style < 0.4 else [-0.45 * depth, 0.45 * depth]:
                self.box("leg", (x, height / 2, z), (thick, height, depth if style < 0.4 else thick))

    def seat(self, width: float, height: float, thick: float, back: float, arms: bool) -> None:
        depth = self.between(0.7, 1.1)
        self.box("top", (0, height, 0), (width, thick, depth))
        self.legs(width, depth, height)
        if back:
            self.box("back", (0, height + back / 2, -depth / 2), (width, back, thick))
        for x in (-width / 2, width / 2) if arms else ():
            self.box("arm", (x, height + 0.3, 0), (thick, thick, depth))

    def cloud(self, count: int) -> np.ndarray:
        """(count, 4): x, y, z and the part."""
        points = np.concatenate([points for points, _, _ in self.surfaces])
        weights = np.concatenate([np.full(len(points), area / len(points)) for points, area, _ in self.surfaces])
        parts = np.concatenate([np.full(len(points), part) for points, _, part in self.surfaces])
        facing = points @ self.random.normal(size=3)
        weights *= np.where(facing > np.quantile(facing, self.between(0.8, 1)), 1e-3, 1)
        chosen = self.random.choice(len(points), count, p=weights / weights.sum())
        cos, sin = np.cos(heading := self.between(0, 2 * np.pi)), np.sin(heading)
        points = points[chosen] @ np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]])
        points += self.random.normal(0, self.between(0.004, 0.012) * np.ptp(points, axis=0).max(), points.shape)
        return np.column_stack([points, parts[chosen]]).astype(np.float32)


def _chair(s: _Sketch) -> None:
    s.seat(s.between(0.7, 1.2), s.between(0.6, 1.1), s.between(0.05, 0.15), s.between(0.5, 1.2), s.maybe())


def _bench(s: _Sketch) -> None:
    s.seat(s.between(1.5, 3), s.between(0.5, 0.9), s.between(0.05, 0.12), s.between(0.4, 0.9), s.maybe())


def _sofa(s: _Sketch) -> None:
    s.seat(s.between(1.2, 2.6), s.between(0.25, 0.5), s.between(0.22, 0.4), s.between(0.5, 0.9), s.maybe(0.8))


def _table(s: _Sketch) -> None:
    s.seat(s.between(0.8, 2.4), s.between(0.5, 1.2), s.between(0.04, 0.15), 0, False)


def _shelf(s: _Sketch) -> None:
    width, depth, height = s.between(0.7, 1.8), s.between(0.4, 0.9), s.between(0.8, 2)
    for level in np.linspace(s.between(0.1, 0.4), height, s.random.integers(2, 5)):
        s.box("top", (0, level, 0), (width, 0.04, depth))
    s.legs(width, depth, height)


def _lamp(s: _Sketch) -> None:
    height, shade = s.between(0.5, 1.6), s.between(0.25, 0.6)
    s.lathe("base", (0, 0, 0), [0, s.between(0.03, 0.2), height], [s.between(0.15, 0.4), 0.04, 0.03])
    s.lathe("shade", (0, height, 0), [-0.1, s.between(0.2, 0.5)], [shade, shade * s.between(0.3, 1)])


def _mug(s: _Sketch) -> None:
    height, radius = s.between(0.6, 1.3), s.between(0.3, 0.55)
    s.lathe("body", (0, 0, 0), [0, 0, height], [0, radius * s.between(0.6, 1), radius])
    s.handle(0.9 * radius, height / 2, height * s.between(0.2, 0.35))


def _vase(s: _Sketch) -> None:
    height, radii = s.between(0.7, 1.6), s.between([0.15, 0.3, 0.15, 0.25], [0.4, 0.55, 0.4, 0.5])
    s.lathe("body", (0, 0, 0), [0, 0, height * s.between(0.25, 0.55), 0.8 * height, height], [0, *radii])


def _bottle(s: _Sketch) -> None:
    height, radius, neck = s.between(0.9, 1.8), s.between(0.22, 0.45), s.between(0.07, 0.18)
    shoulder = height * s.between(0.45, 0.75)
    s.lathe("body", (0, 0, 0), [0, 0, shoulder, shoulder + 0.15 * height, height], [0, radius, radius, neck, neck])
    if s.maybe(0.25):
        s.handle(radius, shoulder * 0.7, 0.2)


def _airplane(s: _Sketch) -> None:
    radius, span = s.between(0.08, 0.2), s.between(1.2, 2.4)
    s.lathe("body", (0, 0, 0), [-1, -0.4, 0.7, 1], [0.03, radius, radius, 0], lying=True)
    s.box("wing", (0, 0, s.between(-0.2, 0.3)), (span, 0.03, s.between(0.2, 0.5)))
    s.box("tail", (0, 0.15, -0.9), (0.03, s.between(0.2, 0.5), 0.2))
    s.box("tail", (0, 0, -0.9), (span / 3, 0.03, 0.18))


CLASSES: dict[str, Callable[[_Sketch], None]] = {
    draw.__name__[1:]: draw for draw in (_airplane, _bench, _bottle, _chair, _lamp, _mug, _shelf, _sofa, _table, _vase)
}


def generate(name: str, number: int, points: int) -> np.ndarray:
    sketch = _Sketch(np.random.default_rng([list(CLASSES).index(name), number]))
    CLASSES[name](sketch)
    return sketch.cloud(points)


def write_folder(folder: Path, train: int, test: int, points: int) -> None:
    """`train` and `test` shapes per class, as {train,test}/<class>/*.npy. Existing files are kept."""
    with track("Making shapes", len(CLASSES) * (train + test), "shapes") as advance:
        for name in CLASSES:
            for number in range(train + test):
                path = folder / ("test" if number < test else "train") / name / f"{name}_{number:03}.npy"
                if not path.exists() or path.stat().st_size < 16 * points:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    np.save(path, generate(name, number, points))
                advance(1, "")
