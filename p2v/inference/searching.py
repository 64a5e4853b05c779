"""Searching a collection. Embeddings and signatures propose, and geometry decides."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from p2v.data.files.signatures import REACH
from p2v.geometry.bodies import Body
from p2v.geometry.boxes import within_reach
from p2v.geometry.verdicts import DIMENSIONS, VERDICTS, Comparison, compare
from p2v.inference.collection import Collection
from p2v.progress import notice, track

PROPOSED_WITHIN = 2 * REACH  # wider than between splits, since a false proposal costs only time
PROPOSALS = 4  # of each kind, per shape
DUPLICATE_SHARE = 0.04
_UNITS = {25.4: "inches", 1000: "metres"}  # and millimetres


@dataclass(frozen=True)
class Match:
    row: int
    file: str
    similarity: float
    comparison: Comparison

    def record(self) -> dict[str, Any]:
        verdict, scale, mirrored, _ = self.comparison
        return {
            "file": self.file,
            "similarity": self.similarity,
            "verdict": verdict,
            "scale": scale,
            "mirrored": mirrored,
        }

    @property
    def verdict(self) -> str:
        """In words."""
        verdict, scale, mirrored, _ = self.comparison
        if verdict != "scaled" or scale is None:
            return verdict
        factor = max(scale, 1 / scale)
        factor = next((ratio for ratio in _UNITS if abs(factor / ratio - 1) < 0.005), factor)
        units = f" ({_UNITS[factor]} and millimetres)" if factor in _UNITS else ""
        return f"scaled {'×' if scale > 1 else '1/'}{factor:.4g}{units}" + ", mirrored" * mirrored


class Search:
    def __init__(self, collection: Collection, tolerance: float, threshold: float | None) -> None:
        collection.check_searchable()
        self.collection, self.tolerance, self.threshold = collection, tolerance, threshold
        self.signatures, self.sizes = collection.columns["signatures"], np.array(collection.columns["sizes"])
        self.body = functools.lru_cache(64)(collection.body)

    def _match(self, body: Body | None, row: int, similarity: float) -> Match:
        other = self.body(row)
        comparison = compare(body, other, self.tolerance) if body and other else Comparison("similar", None)
        return Match(row, str(self.collection.files[row]), min(1.0, float(similarity)), comparison)

    def _passes(self, similarity: float) -> bool:
        return self.threshold is None or similarity >= self.threshold - 1e-6

    def nearest(self, embedding: np.ndarray, body: Body, signature: np.ndarray, top: int) -> list[Match]:
        """The same part first, then its mirrored and scaled relatives, then by similarity."""
        query = _unit(embedding[None])[0]
        similarities = np.concatenate([rows @ query / _lengths(rows) for rows in _pieces(self.collection.embeddings)])
        distances = np.concatenate([_lengths(rows - signature) for rows in _pieces(self.signatures)])
        alike = np.flatnonzero(distances <= PROPOSED_WITHIN)
        other_size = np.abs(np.log(self.sizes[alike] / body.size)) > DIMENSIONS
        alike = alike[np.lexsort((distances[alike], other_size))][: max(top, PROPOSALS)]
        closest = np.argpartition(-similarities, min(top, len(similarities)) - 1)[:top]
        rows = sorted({*alike.tolist(), *(row for row in closest.tolist() if self._passes(similarities[row]))})
        matches = []
        for match in (self._match(body, row, similarities[row]) for row in rows):
            if self._passes(match.similarity):
                matches.append(match)
            elif match.comparison.verdict == "same":
                notice(f"--threshold hides {match.file}, which is the same part, at similarity {match.similarity:.4f}.")
        return sorted(matches, key=lambda match: (VERDICTS.index(match.comparison.verdict), -match.similarity))[:top]

    def duplicates(self) -> list[tuple[int, Match]]:
        """Each shape with the first of its group, or else with a relative. So n copies give n - 1 pairs."""
        proposed, by_embedding = self._proposed(), self._proposed_by_embedding()
        first_of: dict[int, int] = {}
        pairs = []
        rows = sorted(proposed.keys() | by_embedding.keys())
        with track("Comparing", len(rows), "shapes") as advance:
            for row in rows:
                others = [first_of.get(other, other) for other in proposed[row]] + by_embedding[row]
                best = self._best(row, list(dict.fromkeys(others)), by_embedding[row])
                if best:
                    pairs.append((row, best))
                    if best.comparison.verdict == "same":
                        first_of[row] = first_of.get(best.row, best.row)
                advance(1, "")
        return sorted(pairs, key=lambda pair: (VERDICTS.index(pair[1].comparison.verdict), pair[1].row))

    def _best(self, row: int, others: list[int], listed_anyway: list[int]) -> Match | None:
        vectors = _unit(self.collection.embeddings[[row, *others]])
        found: list[Match] = []
        for other, similarity in zip(others, vectors[1:] @ vectors[0]):
            could_be_same = abs(np.log(self.sizes[row] / self.sizes[other])) < 2 * DIMENSIONS
            if not self._passes(similarity) or (found and not could_be_same):
                continue
            match = self._match(self.body(row), other, similarity)
            if match.comparison.verdict == "same":
                return match
            found += [match] if match.comparison.verdict != "similar" or other in listed_anyway else []
        return min(found, key=lambda match: VERDICTS.index(match.comparison.verdict), default=None)

    def _proposed(self) -> dict[int, list[int]]:
        """Earlier shapes of nearly the same signature: first those of the same size too."""
        rows, proposed = np.flatnonzero(np.isfinite(self.sizes)), defaultdict(list)
        signatures = self.signatures[rows]
        sized = np.column_stack([signatures, np.log(self.sizes[rows]) * PROPOSED_WITHIN / DIMENSIONS / 2])
        for vectors in (sized.astype(np.float32), signatures):
            for row, other in _closest_earlier(vectors, PROPOSED_WITHIN, PROPOSALS):
                proposed[int(rows[row])].append(int(rows[other]))
        return proposed

    def _proposed_by_embedding(self) -> dict[int, list[int]]:
        """With a threshold, and for format version 1, whose shapes have no geometry."""
        proposed: dict[int, list[int]] = defaultdict(list)
        if self.threshold is None and np.isfinite(self.sizes).all():
            return proposed
        vectors = _unit(self.collection.embeddings)
        mean_distance = 1 - float(np.square(vectors.mean(0, dtype=np.float64)).sum())
        distance = max(DUPLICATE_SHARE * mean_distance, 1e-5) if self.threshold is None else 1 - self.threshold
        for row, other in _closest_earlier(vectors, (2 * distance + 2e-6) ** 0.5, 1):
            if self.threshold is not None or np.isnan(self.sizes[[row, other]]).any():
                proposed[row].append(other)
        return proposed


def _closest_earlier(vectors: np.ndarray, reach: float, count: int) -> Iterator[tuple[int, int]]:
    """Each row with up to so many of the rows before it that lie within reach, the closest first."""
    with track("Searching", len(vectors), "shapes") as advance:
        for rows, others, squares in within_reach(vectors, vectors, reach):
            squares[rows[:, None] <= others] = np.inf
            for place in np.flatnonzero(squares.min(1) < np.inf):
                near = np.flatnonzero(squares[place] < np.inf)
                for other in others[near[np.argsort(squares[place, near], kind="stable")[:count]]]:
                    yield int(rows[place]), int(other)
            advance(len(rows), "")


def _pieces(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Copies that fit the cache. Rows within a ZIP file are not aligned, which makes arithmetic on them slow."""
    return (np.array(rows[start : start + 2048]) for start in range(0, len(rows), 2048))


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows)).clip(1e-12)


def _unit(rows: np.ndarray) -> np.ndarray:
    rows = np.array(rows)
    rows /= _lengths(rows)[:, None]
    return rows
