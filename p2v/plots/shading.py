"""Shaded pictures of meshes and clouds, drawn with NumPy, so that they need no display and no graphics card."""

from collections.abc import Callable

import numpy as np

from p2v.data.generated.sketch import turn

Paint = Callable[[np.ndarray, np.ndarray], np.ndarray]  # colours for places, given also their faces or points

STEEL = np.array([0.62, 0.7, 0.8])
FRONT, BACK = (turn(0, 0.45) @ turn(1, angle) for angle in (-0.6, 2.2))  # two views of a y-up shape
_LIGHT = np.array([-0.3, 0.55, 0.78])
_FINENESS = 2  # drawn this many times larger, for smooth edges


def shaded(points: np.ndarray, faces: np.ndarray | None, size: int, paint: Paint | None = None) -> np.ndarray:
    """(size, size, 3) in 0..1, of what lies within the unit sphere, seen along z."""
    width = size * _FINENESS
    screen = (points * [1, -1, 1] + [1.02, 1.02, 0]) * (width / 2.04)
    x, y, depth, owners = _discs(screen, width) if faces is None else _triangles(screen[faces], width)
    order = np.flatnonzero((x >= 0) & (x < width) & (y >= 0) & (y < width))
    order = order[np.argsort(depth[order])]  # the nearest is written last
    shown, depths = np.full((width, width), -1), np.full((width, width), -float(width))
    shown[y[order], x[order]], depths[y[order], x[order]] = owners[order], depth[order]
    steps = [np.diff(depths, 2, axis, -width, -width) for axis in (0, 1)]
    if faces is None:  # without normals: far points fade, and outlines darken
        light = (0.85 + 0.5 * depths / width) * (1 - 0.45 * (np.minimum(*steps) < -width / 25))
    else:
        a, b, c = points[faces].swapaxes(0, 1)
        normals = np.cross(b - a, c - a)
        normals = (normals * np.sign(normals[:, 2:]) / np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-30))[
            shown
        ]
        creases = [(normals * np.roll(normals, 1, axis)).sum(2) < 0.8 for axis in (0, 1)]
        is_edge = creases[0] | creases[1] | (np.minimum(*steps) < -width / 60)
        light = (0.55 + 0.55 * (normals @ _LIGHT).clip(0)) * (1 - 0.65 * is_edge)
    image, (rows, columns) = np.ones((width, width, 3)), np.nonzero(shown >= 0)
    places = (np.column_stack([columns, rows, depths[rows, columns]]) * (2.04 / width) - [1.02, 1.02, 0]) * [1, -1, 1]
    image[rows, columns] = light[rows, columns, None] * (paint(places, shown[rows, columns]) if paint else STEEL)
    return image.reshape(size, _FINENESS, size, _FINENESS, 3).mean((1, 3)).clip(0, 1)


def _discs(screen: np.ndarray, width: int) -> tuple[np.ndarray, ...]:
    radius = int(np.clip(width / 3 / len(screen) ** 0.5, 1, width / 80))
    across, down = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1)
    within = across**2 + down**2 <= radius**2 + 1
    x, y = ((screen[:, axis, None].astype(int) + steps[within]).ravel() for axis, steps in enumerate([across, down]))
    owners = np.arange(len(screen)).repeat(within.sum())
    return x, y, screen[owners, 2], owners


def _triangles(corners: np.ndarray, width: int) -> tuple[np.ndarray, ...]:
    """Every pixel of every triangle, row by row."""
    faces, y = _whole_numbers_between(corners[..., 1].min(1), corners[..., 1].max(1), width)
    starts, ends = corners[faces], np.roll(corners[faces], 1, 1)
    with np.errstate(all="ignore"):
        along = (y[:, None] - starts[..., 1]) / (ends - starts)[..., 1]
        crossings = starts + along[..., None] * (ends - starts)  # of the row with each edge
    crosses, rows = (along >= 0) & (along <= 1), np.arange(len(y))
    left = crossings[rows, np.where(crosses, crossings[..., 0], np.inf).argmin(1)]
    right = crossings[rows, np.where(crosses, crossings[..., 0], -np.inf).argmax(1)]
    spans, x = _whole_numbers_between(left[:, 0], right[:, 0], width)
    left, right = left[spans], right[spans]
    depth = left[:, 2] + (right - left)[:, 2] * (x - left[:, 0]) / (right - left)[:, 0]
    return x, y[spans], depth, faces[spans]


def _whole_numbers_between(lows: np.ndarray, highs: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """For each number, the row of its range, and itself."""
    first, end = (np.ceil(np.nan_to_num(bound)).clip(0, limit).astype(int) for bound in (lows, highs))
    counts = (end - first).clip(0)
    rows = np.arange(len(counts)).repeat(counts)
    return rows, np.arange(len(rows)) - (counts.cumsum() - counts - first)[rows]
