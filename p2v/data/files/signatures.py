"""Telling whether two shapes are the same, however they were placed, scaled, rounded or meshed.

A signature is the mean of some waves over a shape's surface. The waves run along measures that the shape
itself defines, so turning it changes nothing, and rounding or meshing it again changes little.
"""

import hashlib

import numpy as np

from p2v.geometry.boxes import within_reach

LENGTH = 32
TOLERANCE = 0.004  # root mean square. Two tessellations of a CAD part lie closer, two scans of one object farther
REACH = TOLERANCE * LENGTH**0.5  # the same, as a distance
MAX_POINTS = 1 << 20
PIECE = 1 << 12
_SOFTENING = np.eye(3, dtype=np.float32) / 100  # so that a flat shape has a short axis of some length
# Stored signatures depend on these, so they come from plain arithmetic and never change.
_DRAWS = np.arange(1, LENGTH + 1)[:, None] ** 2 * np.sqrt([2, 3, 5, 7, 11, 13, 17, 19]) % 1
_WAVES, _PHASES = (8 * (_DRAWS[:, 1:] - 0.5)).astype(np.float32), (2 * np.pi * _DRAWS[:, :1]).astype(np.float32)


def stride_for(count: int) -> int:
    """Of so many points, a signature looks at one in this many."""
    return -(-count // MAX_POINTS)


def signature(columns: np.ndarray, weights: np.ndarray | None = None, handed: bool = True) -> np.ndarray:
    """(LENGTH,) for points (3, N), equal or weighted. Unless `handed`, a mirror image has the same."""
    stride = stride_for(columns.shape[1])
    points = columns[:, ::stride]
    shares = np.ones(points.shape[1]) if weights is None else weights[::stride]
    shares = shares / shares.sum()
    points = points - (points @ shares)[:, None]
    points = (points / np.sqrt((np.square(points) @ shares).sum())).astype(np.float32)
    shares = shares.astype(np.float32)
    measures, mean = _measures(points, shares, handed), np.zeros(LENGTH, np.float32)
    for start in range(0, len(shares), PIECE):
        waves = _WAVES @ measures[:, start : start + PIECE] + _PHASES
        mean += np.cos(waves, out=waves) @ shares[start : start + PIECE]
    return mean


def _measures(points: np.ndarray, shares: np.ndarray, handed: bool) -> np.ndarray:
    """(7, N) numbers that turning the shape leaves alone. None needs principal axes, which a cube or washer lacks."""
    covariance, squares = (points * shares) @ points.T, np.square(points).sum(0)
    along_long_axes = 2 * (points * (covariance @ points)).sum(0)
    along_short_axes = (points * (np.linalg.inv(3 * covariance + _SOFTENING) @ points)).sum(0)
    radii = np.sqrt(np.abs([squares, along_long_axes, along_short_axes]))

    lean = points @ (squares * shares)  # towards the far-flung side
    (a, b, c), (x, y, z) = (covariance @ lean).tolist(), lean.tolist()
    twist = np.array([b * z - c * y, c * x - a * z, a * y - b * x], np.float32)  # which a mirror reverses
    leaning, twisting = lean @ points / ((lean @ lean) ** 0.5 + 0.3), twist @ points / ((twist @ twist) ** 0.5 + 0.02)

    # The mean third and fourth power of the cosine to all other points, which tell a block's corners from its faces.
    bearings = points / np.sqrt(squares + 0.1)
    pairs = (bearings[:, None] * bearings).reshape(9, -1)
    weighted = (pairs * shares).T
    third, fourth = ((own * ((own @ weighted) @ pairs)).sum(0) for own in (bearings, pairs))
    return np.array([*radii, leaning, twisting * handed, 6 * fourth, 10 * third])


def copies_among(queries: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each query signature, the row of a copy among the known ones, or -1. Copies get the same row."""
    found = np.full(len(queries), -1)
    for rows, others, squares in within_reach(queries, known, REACH):
        close = squares < np.inf
        found[rows] = np.where(close.any(1), others[close.argmax(1)], -1)
    return found


def exact_key(columns: np.ndarray) -> int:
    """A hash of rounded moments, which units, offset, order and thinning do not change. Splits are drawn by it."""
    centered = columns - columns.mean(1, keepdims=True)
    centered /= max(centered.max(), -centered.min()) or 1
    moments = np.concatenate([centered @ centered.T, np.square(centered) @ centered.T]) / columns.shape[1]
    rounded = np.floor(moments * 19_997 + 0.318).astype("<i4")  # round values lie on no boundary
    return int.from_bytes(hashlib.sha256(rounded.tobytes() + b"%d" % columns.shape[1]).digest()[:7], "big")
