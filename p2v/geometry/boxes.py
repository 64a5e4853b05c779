"""Finding which points lie in which boxes, in any dimension, without comparing every pair. NumPy only."""

from collections.abc import Iterator

import numpy as np


def blocks(
    points: np.ndarray, lows: np.ndarray, highs: np.ndarray, size: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows of points, each with the ascending rows of all boxes that may hold one of them. About `size` pairs a block.

    The points are halved again and again along their widest axis, and each half keeps the boxes that reach it.
    """
    points, lows, highs = (np.ascontiguousarray(rows.T) for rows in (points, lows, highs))
    waiting = [(np.arange(points.shape[1]), np.arange(lows.shape[1]))]
    while waiting:
        rows, boxes = waiting.pop()
        if not len(rows) or not len(boxes):
            continue
        if len(rows) * len(boxes) <= size or len(rows) <= 16:
            yield rows, boxes
            continue
        axis = points[:, rows[:: 1 + len(rows) // 64]].var(1).argmax()
        along = points[axis][rows]
        for half in np.array_split(np.argpartition(along, len(rows) // 2), [len(rows) // 2]):
            reaching = (lows[axis][boxes] <= along[half].max()) & (highs[axis][boxes] >= along[half].min())
            waiting.append((rows[half], boxes[reaching]))


def within_reach(queries: np.ndarray, known: np.ndarray, reach: float) -> Iterator[tuple[np.ndarray, ...]]:
    """Rows of queries, ascending rows of known vectors, and their squared distances: infinite beyond the reach."""
    if not len(queries) or not len(known):
        return
    some = known[:: 1 + len(known) // 10_000].astype(np.float64)
    center = some.mean(0)
    # Vectors are at least as close along their principal axes, of which the first few tell most apart.
    axes = np.linalg.eigh((some - center).T @ (some - center))[1][:, -12:].astype(known.dtype)
    places, margin = known @ axes, 1.01 * reach + 1e-6
    for rows, others in blocks(queries @ axes, places - margin, places + margin, 1 << 17):
        ours, theirs = queries[rows] - center, known[others] - center
        squares = np.square(ours).sum(1)[:, None] + np.square(theirs).sum(1) - 2 * ours @ theirs.T
        yield rows, others, np.where(squares <= reach**2, squares, np.inf)
