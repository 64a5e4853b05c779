"""An order of points that depends on nothing but the points."""

import functools

import numpy as np

SHUFFLE_STEP, SHUFFLE_MODULUS = 2654435761, 2**32  # the golden ratio
TIE_STEPS = 2**30  # distances closer than one of these differ only by rounding


def sorted_order(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order by x, y and z, which units and offset do not change, and where in it a new point begins."""
    order = np.argsort(columns[0])
    tied = np.flatnonzero(np.diff(columns[0][order]) == 0)
    first = np.ones(len(order), bool)
    if len(tied):  # lexsort is slow, so it sees only the points that need it
        involved = np.zeros(len(order), bool)
        involved[tied] = involved[tied + 1] = True
        rows = order[involved]
        order[involved] = rows[np.lexsort(columns[::-1].take(rows, axis=1))]
        same = (columns.take(order[tied], axis=1) == columns.take(order[tied + 1], axis=1)).all(0)
        first[tied[same] + 1] = False
    return order, first


def even_order(count: int, wanted: int) -> np.ndarray:
    """The start of an order in which every prefix is spread evenly. Plain arithmetic, so ONNX can follow."""
    keys = np.arange(count) * SHUFFLE_STEP % SHUFFLE_MODULUS
    chosen = np.argpartition(keys, wanted)[:wanted] if wanted < count else np.arange(count)
    return chosen[np.argsort(keys[chosen])]


@functools.lru_cache(8)
def fixed_draws(rows: int, count: int) -> np.ndarray:
    """Uniform numbers that are the same every time."""
    return np.random.default_rng(0).random((rows, count))


def outward_order(columns: np.ndarray, center: np.ndarray) -> np.ndarray:
    """By distance from `center`, which turning does not change either. Ties keep the order that they have."""
    distances = squared_distances(columns, center)
    return np.argsort(np.floor(distances * (TIE_STEPS / distances.max()) + 0.318), kind="stable")


def squared_distances(columns: np.ndarray, point: np.ndarray) -> np.ndarray:
    x, y, z = (np.square(column - value) for column, value in zip(columns, point))
    return x + y + z
