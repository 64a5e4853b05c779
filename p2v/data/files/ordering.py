"""An order of points that depends on nothing but the points."""

import functools
from collections.abc import Iterable

import numpy as np

SHUFFLE_STEP, SHUFFLE_MODULUS = 2654435761, 2**32  # the golden ratio
TIE_STEPS = 2**30  # distances closer than one of these differ only by rounding


def sorted_order(columns: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The order by x, y and z, which units and offset do not change, and where in it a new point begins.

    This is `np.lexsort` at several times the speed: a later column sorts only the ties that it can break.
    """
    first, *others = map(np.ascontiguousarray, columns)
    order = np.argsort(first)
    is_new = _changes(first[order])
    for column in others:
        if is_new.all():
            break
        values, tie = column[order], is_new.cumsum()
        is_broken = np.zeros(tie[-1] + 1, bool)
        is_broken[tie[_changes(values) & ~is_new]] = True
        places = np.flatnonzero(is_broken[tie])
        by_value = places[np.argsort(values[places])]
        moved = by_value[np.sort(tie[by_value] << 32 | np.arange(len(places))) & 0xFFFFFFFF]  # by tie, then by value
        order[places] = order[moved]
        is_new[places] |= _changes(values[moved])
    return order, is_new


def _changes(values: np.ndarray) -> np.ndarray:
    changes = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=changes[1:])
    return changes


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
