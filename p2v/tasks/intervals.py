"""How far a score may be from what more shapes would show. All intervals are of 95%."""

from collections.abc import Callable

import numpy as np

Z = 1.959964
RESAMPLES = 400


def share_interval(successes: int, count: int) -> list[float]:
    """Wilson's, which stays honest at 20 of 20."""
    middle = (successes + Z**2 / 2) / (count + Z**2)
    reach = Z * (successes * (count - successes) / count + Z**2 / 4) ** 0.5 / (count + Z**2)
    return [max(0.0, middle - reach), min(1.0, middle + reach)]


def resampled_interval(rows: np.ndarray, score: Callable[[np.ndarray], float]) -> list[float]:
    """By the bootstrap, for a score of rows that each belong to one shape."""
    rows = rows[np.lexsort(rows.reshape(len(rows), -1).T)]  # so that the order of the shapes makes no difference
    draws = np.random.default_rng(0)
    scores = [score(rows[draws.integers(len(rows), size=len(rows))]) for _ in range(RESAMPLES)]
    return np.quantile(scores, [0.025, 0.975]).tolist()
