"""The data set `generated-shapes`, whose shapes are made when they are read. Its classes are designs."""

import numpy as np

from p2v.data.generated import FAMILIES, sketched
from p2v.data.generated.scanning import scanned
from p2v.data.generated.sketch import turn
from p2v.data.schema import Schema
from p2v.data.store import Provenance, Store

NAME = "generated-shapes"
SHAPES, DESIGNS, POINTS = 600_000, 3_000, 1024
# The most varied families get the most designs.
MIX = [*FAMILIES, *["assembly"] * 6, *["block"] * 2, "shelf", "table", "tree"]
SCANNED, SPARSE, LYING, HEADING = 0.2, 0.03, 0.3, 0.1  # shares of the shapes


class GeneratedStore(Store):
    def __init__(self) -> None:
        designs = [f"{MIX[design % len(MIX)]} {design}" for design in range(DESIGNS)]
        self.name, self.is_named = NAME, True
        self.schema = Schema(designs, pool=POINTS, benchmark=NAME, orientation="open")
        self.provenance = Provenance(NAME, "", {}, None, fingerprint=f"{NAME}-1")
        self.keys = np.arange(SHAPES)
        self.labels, self.splits = self.keys % DESIGNS, {"train": self.keys}
        self.sizes, self.metres = np.full(SHAPES, POINTS), np.full(SHAPES, np.nan)
        self.parts = self.values = None

    def cloud(self, row: int, limit: int | None = None) -> dict[str, np.ndarray]:
        variant, design = divmod(int(row), DESIGNS)
        sketch, draws = sketched(MIX[design % len(MIX)], design, variant), np.random.default_rng(row)
        count = int(draws.integers(64, POINTS // 3)) if draws.random() < SPARSE else POINTS
        points, _ = scanned(sketch, count, draws) if draws.random() < SCANNED else sketch.surface(count, draws)
        return {"points": _posed(points - points.mean(0), draws)[:limit].astype(np.float32)}


def _posed(points: np.ndarray, draws: np.random.Generator) -> np.ndarray:
    """As models meet shapes in the three modes: mostly upright and square to the axes, or else longest axis first."""
    points = points @ turn(1, np.pi / 2 * (draws.uniform(0, 4) if draws.random() < HEADING else draws.integers(4)))
    if draws.random() < LYING:
        lengths, tails = np.log(points.std(0) + 1e-9), np.mean((points / (points.std(0) + 1e-9)) ** 3, 0)
        doubts = draws.normal(0, 0.1, (2, 3))
        points = (points * np.sign(tails + doubts[0]))[:, np.argsort(doubts[1] - lengths)]
    return points / np.sqrt(np.square(points).sum(1).max())
