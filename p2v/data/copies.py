"""Keeping copies of a shape on one side of a split, and out of the scores of a model that trained on one."""

from dataclasses import dataclass

import numpy as np

from p2v.data.files.signatures import copies_among


@dataclass(frozen=True)
class Signed:
    """Shapes by their signatures, and their classes: -1 where there is none."""

    signatures: np.ndarray
    labels: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Signed":
        return Signed(self.signatures[rows], self.labels[rows])

    def copies_in(self, known: "Signed") -> np.ndarray:
        """The row of a copy of each shape, or -1. Under another class, a shape is no copy: it teaches the opposite."""
        found = copies_among(self.signatures, known.signatures)
        twins = np.flatnonzero((found >= 0) & (self.labels >= 0))
        for label in np.unique(self.labels[twins[self.labels[twins] != known.labels[found[twins]]]]):
            rows, alike = twins[self.labels[twins] == label], np.flatnonzero(np.isin(known.labels, (label, -1)))
            found[rows] = np.append(alike, -1)[copies_among(self.signatures[rows], known.signatures[alike])]
        return found


def held_out(shapes: Signed, keys: np.ndarray, share: float) -> np.ndarray:
    """`share` of each class: at least one shape of two, and never the only one.

    The choice goes by content, so copies stay together and added files move few others.
    """
    group = copies_among(shapes.signatures, shapes.signatures)
    while (group[group] != group).any():  # a copy of a copy
        group = group[group]
    least = keys.copy()
    np.minimum.at(least, group, keys)
    keys, chosen = least[group], []
    for label in np.unique(shapes.labels):
        distinct = np.unique(keys[shapes.labels == label])
        chosen.append(distinct[: min(max(1, round(share * len(distinct))), len(distinct) - 1)])
    return np.isin(keys, np.concatenate(chosen))
