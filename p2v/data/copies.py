"""Keeping copies of a shape on one side of a split, and out of the scores of a model that trained on one."""

import itertools
from dataclasses import dataclass

import numpy as np

from p2v.data.files.ordering import SHUFFLE_MODULUS, SHUFFLE_STEP
from p2v.data.files.signatures import REACH, copies_among

SIZE_TOLERANCE = 0.003  # relative


@dataclass(frozen=True)
class Signed:
    """Shapes by their signatures, and their classes: -1 where there is none."""

    signatures: np.ndarray
    labels: np.ndarray
    has_parts: bool = False  # which a copy gives away under any class
    groups: np.ndarray | None = None  # as the user states them; the shapes of one count as copies

    @classmethod
    def of(
        cls,
        signatures: np.ndarray,
        metres: np.ndarray,
        labels: np.ndarray,
        has_parts: bool,
        groups: np.ndarray | None = None,
    ) -> "Signed":
        """Where real size is known, a copy must have the same."""
        if not np.isnan(metres).any():
            signatures = np.column_stack([signatures, np.log(metres) * (REACH / SIZE_TOLERANCE)])
        return cls(signatures, labels, has_parts, groups)

    def __getitem__(self, rows: np.ndarray) -> "Signed":
        groups = None if self.groups is None else self.groups[rows]
        return Signed(self.signatures[rows], self.labels[rows], self.has_parts, groups)

    def _among(self, known: "Signed") -> np.ndarray:
        shared = min(self.signatures.shape[1], known.signatures.shape[1])
        return copies_among(self.signatures[:, :shared], known.signatures[:, :shared])

    def contradicted_by(self, known: "Signed") -> np.ndarray:
        """For each shape, the row of the same shape under another class, or -1."""
        found = np.full(len(self.labels), -1)
        if self.has_parts:
            return found
        # Any two classes differ in some bit of their number, so this takes a few searches and not one per class.
        bits = int(max(known.labels.max(initial=0), self.labels.max(initial=0))).bit_length()
        for bit, value in itertools.product(range(bits), (0, 1)):
            rows = np.flatnonzero((self.labels >= 0) & (self.labels >> bit & 1 == value))
            others = np.flatnonzero((known.labels >= 0) & (known.labels >> bit & 1 != value))
            found[rows] = np.maximum(found[rows], np.append(others, -1)[self[rows]._among(known[others])])
        return found

    def copies_in(self, known: "Signed") -> np.ndarray:
        """The row of a copy of each shape, or -1. One that occurs under two classes gives neither away."""
        found = self._among(known)
        twins = np.flatnonzero(found >= 0)
        found[twins[self[twins].contradicted_by(known) >= 0]] = -1
        if self.groups is not None and known.groups is not None:
            members = {group: row for row, group in enumerate(known.groups.tolist())}
            found = np.array([members.get(group, row) for group, row in zip(self.groups.tolist(), found)], int)
        return found


def held_out(shapes: Signed, keys: np.ndarray, share: float) -> np.ndarray:
    """`share` of each class: at least one shape of two, and never the only one.

    The choice goes by content, so copies stay together and added files move few others.
    """
    keys, chosen = _shared_keys(shapes, keys), []
    for label in np.unique(shapes.labels):
        distinct = np.unique(keys[shapes.labels == label])
        chosen.append(distinct[: min(max(1, round(share * len(distinct))), len(distinct) - 1)])
    return np.isin(keys, np.concatenate(chosen))


def folds_of(shapes: Signed, keys: np.ndarray, count: int) -> list[np.ndarray]:
    """The rows of up to so many folds, over which each class is spread evenly. Copies stay together."""
    _, first, member_of = np.unique(_shared_keys(shapes, keys), return_index=True, return_inverse=True)
    turn = np.argsort(np.argsort(shapes.labels[first], kind="stable"))
    return [np.flatnonzero(turn[member_of] % count == fold) for fold in range(min(count, len(first)))]


def _shared_keys(shapes: Signed, keys: np.ndarray) -> np.ndarray:
    """A random-looking number per shape, which its copies and its group have too."""
    group = copies_among(shapes.signatures, shapes.signatures)
    while (group[group] != group).any():  # a copy of a copy
        group = group[group]
    keys = _least_within(group, keys)
    # One shape at many sizes has one key, yet its sizes, or its classes, make it several.
    group = np.where(shapes.contradicted_by(shapes) >= 0, np.arange(len(keys)), group)
    alike, counts = np.unique(np.unique(np.stack([keys, group]), axis=1)[0], return_counts=True)
    keys = np.where(np.isin(keys, alike[counts > 1]), keys ^ (group * SHUFFLE_STEP % SHUFFLE_MODULUS), keys)
    while shapes.groups is not None and ((merged := _least_within(shapes.groups, keys)) != keys).any():
        keys = _least_within(keys, merged)
    return keys


def _least_within(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    _, first, member_of = np.unique(groups, return_index=True, return_inverse=True)
    least = keys[first]
    np.minimum.at(least, member_of, keys)
    return least[member_of]
