"""What scanners do to a shape: one-sided views, uneven density, clutter and noise."""

import numpy as np

from p2v.data.generated.sketch import PARTS, Sketch, turn

PIXELS = 20  # across a view
_BASE = PARTS.index("base")


def scanned(sketch: Sketch, count: int, draws: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Points (count, 3) and their parts. Clutter counts as the base."""
    points, parts = sketch.surface(3 * count, draws)
    low, high = points.T.copy().min(1), points.T.copy().max(1)
    size = (high - low).max()
    if draws.random() < 0.25:  # a patch of floor, or a wall behind
        axis, clutter = draws.choice([1, 1, 2]), int(len(points) * draws.uniform(0.02, 0.25))
        points[:clutter], parts[:clutter] = draws.uniform(low - size / 10, high + size / 10, (clutter, 3)), _BASE
        points[:clutter, axis] = low[axis]
    toward = turn(0, draws.uniform(0, 1.4)) @ turn(1, draws.uniform(0, 2 * np.pi))
    seen = toward @ (points - (low + high) / 2).T / size
    weights = np.exp(draws.uniform(0, 2.5) * seen[2])
    if draws.random() < 0.6:
        weights *= np.where(_in_front(seen), 1, draws.choice([1e-4, 0.1]))
    chosen = np.argsort(draws.exponential(size=len(points)) / weights)[:count]  # by weight, without repeats
    chosen = draws.permutation(chosen)
    return points[chosen] + draws.normal(0, size * draws.uniform(0.001, 0.01), (count, 3)), parts[chosen]


def _in_front(seen: np.ndarray) -> np.ndarray:
    """Which of (3, N) points, within a cube of size 1, an eye far along z sees."""
    column, row = ((seen[:2] + 1) * PIXELS).astype(int).clip(0, 2 * PIXELS - 1)
    pixels, nearest = column * 2 * PIXELS + row, np.full(4 * PIXELS**2, -np.inf)
    np.maximum.at(nearest, pixels, seen[2])
    return seen[2] > nearest[pixels] - 1.5 / PIXELS
