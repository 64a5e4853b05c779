"""The way from a file's coordinates to a clean cloud's, and back. Only this module turns shapes upright."""

from dataclasses import dataclass
from typing import Any

import numpy as np

# Rotations, as (source axes, signs): swapping two axes alone would mirror the shape.
_TO_Y_UP = {"x": ([1, 0, 2], [-1, 1, 1]), "z": ([0, 2, 1], [1, 1, -1])}


def turned(points: Any, up: str | None) -> Any:
    """An array or tensor (..., 3), from the files' axes to y-up."""
    if up not in _TO_Y_UP:
        return points
    axes, signs = _TO_Y_UP[up]
    flips = np.array(signs, points.dtype) if isinstance(points, np.ndarray) else points.new_tensor(signs)
    return points[..., axes] * flips


def turned_back(points: np.ndarray, up: str | None) -> np.ndarray:
    if up not in _TO_Y_UP:
        return points
    axes, signs = _TO_Y_UP[up]  # each rotation's axes are their own inverse
    return (points * np.array(signs, points.dtype))[..., axes]


@dataclass(frozen=True)
class Frame:
    stretch: np.ndarray  # (3,), which gives the file's axes one unit
    up: str | None
    center: np.ndarray  # once stretched and turned
    radius: float

    def to_cloud(self, points: np.ndarray) -> np.ndarray:
        return ((turned(points * self.stretch, self.up) - self.center) / self.radius).astype(np.float32)

    def to_file(self, points: np.ndarray) -> np.ndarray:
        return turned_back(points.astype(np.float64) * self.radius + self.center, self.up) / self.stretch
