"""Telling whether two shapes are the same, however they were placed, scaled, rounded or meshed.

A signature is the mean of some waves over a shape's surface. The waves run along distances that the shape
itself defines, so turning it changes nothing, and rounding or meshing it again changes little.
"""

import hashlib

import numpy as np

LENGTH = 32
TOLERANCE = 0.003  # root mean square. Two scans of one object, of 1,024 points each, are 10 times farther apart
MAX_POINTS = 1 << 20
# Stored signatures depend on these, so they come from plain arithmetic and never change.
_DRAWS = np.arange(1, LENGTH + 1)[:, None] ** 2 * np.sqrt([2, 3, 5, 7, 11, 13]) % 1
_WAVES, _PHASES = (8 * (_DRAWS[:, :5] - 0.5)).astype(np.float32), (2 * np.pi * _DRAWS[:, 5:]).astype(np.float32)


def signature(columns: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """(LENGTH,) for points (3, N), which count equally or by their weights."""
    stride = -(-columns.shape[1] // MAX_POINTS)
    points = columns[:, ::stride]
    shares = np.ones(points.shape[1]) if weights is None else weights[::stride]
    shares = shares / shares.sum()
    points = points - (points @ shares)[:, None]
    points /= np.abs(points).max()
    points, shares = points.astype(np.float32), shares.astype(np.float32)
    points /= np.sqrt((np.square(points) @ shares).sum())
    spread, axes = np.linalg.eigh((points * shares) @ points.T)
    points = (axes * np.linalg.det(axes)).T @ points  # principal axes, by a proper rotation
    squares = np.square(points)
    # No distance depends on which axes were chosen where several would do, as for a cube or a washer.
    radii = np.sqrt(np.stack([np.ones(3, np.float32), 2 * spread.clip(0), 1 / (3 * spread + 0.01)]) @ squares)
    lean = points @ (squares.sum(0) * shares)  # towards the far-flung side
    twist = (lean * spread)[[1, 2, 0]] * lean[[2, 0, 1]] - (lean * spread)[[2, 0, 1]] * lean[[1, 2, 0]]
    directions = np.stack([lean / (np.linalg.norm(lean) + 0.3), twist / (np.linalg.norm(twist) + 0.02)])
    distances = np.concatenate([radii, directions @ points])  # the last changes sign in a mirror
    pieces = (slice(start, start + 16384) for start in range(0, len(shares), 16384))
    return np.sum([np.cos(_WAVES @ distances[:, piece] + _PHASES) @ shares[piece] for piece in pieces], 0)


def copies_among(queries: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each query signature, the row of a copy among the known ones, or -1. Copies get the same row."""
    found = np.full(len(queries), -1)
    if not len(queries) or not len(known):
        return found
    queries, known, reach = queries.astype(np.float64), known.astype(np.float64), TOLERANCE * LENGTH**0.5
    # Copies are as close along any one direction, so sorting along the widest leaves few to compare.
    direction = np.linalg.eigh(np.cov(np.concatenate([queries, known]).T))[1][:, -1]
    order = np.argsort(known @ direction, kind="stable")
    known, places = known[order], known[order] @ direction
    for rows in np.array_split(np.argsort(queries @ direction), -(-len(queries) // 256)):
        block, along = queries[rows], queries[rows] @ direction
        start, end = np.searchsorted(places, [along.min() - reach, along.max() + reach])
        if start < end:
            near = known[start:end]
            close = np.square(block).sum(1)[:, None] + np.square(near).sum(1) - 2 * block @ near.T <= reach**2
            found[rows] = np.where(close.any(1), order[start + close.argmax(1)], -1)
    return found


def exact_key(columns: np.ndarray) -> int:
    """A hash of rounded moments, which units, offset, order and thinning do not change. Splits are drawn by it."""
    centered = columns - columns.mean(1, keepdims=True)
    centered /= max(centered.max(), -centered.min()) or 1
    moments = np.concatenate([centered @ centered.T, np.square(centered) @ centered.T]) / columns.shape[1]
    rounded = np.floor(moments * 19_997 + 0.318).astype("<i4")  # round values lie on no boundary
    return int.from_bytes(hashlib.sha256(rounded.tobytes() + b"%d" % columns.shape[1]).digest()[:7], "big")
