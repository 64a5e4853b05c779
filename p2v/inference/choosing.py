"""Which shapes are most worth labelling: those that stand for many others, and for none that is in the table."""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_CLUSTERED = 30_000  # shapes; more are sampled
SIZE_SHARE = 0.25  # of all the variation, if size is known
ROUNDS = 15


def for_comparing(embeddings: Tensor, metres: Tensor) -> Tensor:
    """Rows in which every feature counts the same, and real size too if it is known."""

    def standardized(rows: Tensor) -> Tensor:
        return (rows - rows.mean(0)) / rows.std(0, correction=0).clamp(min=1e-6)

    features = F.normalize(standardized(embeddings))
    if metres.isnan().any():
        return features
    return torch.cat([features * (1 - SIZE_SHARE) ** 0.5, standardized(metres.log()[:, None]) * SIZE_SHARE**0.5], 1)


def most_typical(features: Tensor, listed: list[int], count: int) -> list[int]:
    """The rows nearest to k-means centers, the largest clusters first. Listed rows are fixed centers."""
    draws = torch.Generator().manual_seed(0)
    is_free = torch.ones(len(features), dtype=torch.bool).index_fill_(0, torch.tensor(listed, dtype=torch.long), False)
    rows = is_free.nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=draws)[:MAX_CLUSTERED]]
    points, count = features[rows], min(count, len(rows))
    if not count:
        return []
    to_listed = torch.cdist(points, features[listed]).amin(1) if listed else torch.full((len(rows),), 1e3)
    centers = _spread_out(points, to_listed, count, draws)
    for _ in range(ROUNDS):
        distances, nearest = torch.cdist(points, centers).min(1)
        is_theirs = distances < to_listed
        sizes = torch.bincount(nearest[is_theirs], minlength=count)
        sums = torch.zeros_like(centers).index_add_(0, nearest[is_theirs], points[is_theirs])
        centers = torch.where(sizes[:, None] > 0, sums / sizes[:, None], centers)
    chosen: list[int] = []
    for distances in torch.cdist(centers[sizes.argsort(descending=True, stable=True)], points):
        distances[chosen] = torch.inf
        chosen.append(int(distances.argmin()))
    return rows[chosen].tolist()


def _spread_out(points: Tensor, gaps: Tensor, count: int, draws: torch.Generator) -> Tensor:
    """Greedy k-means++: of a few far-flung candidates, the one that brings the others closest."""
    centers, gaps = [], gaps.square()
    for _ in range(count):
        candidates = torch.multinomial(gaps + 1e-12, 8, replacement=True, generator=draws)
        narrowed = torch.cdist(points[candidates], points).square().minimum(gaps)
        best = narrowed.sum(1).argmin()
        centers.append(points[candidates[best]])
        gaps = narrowed[best]
    return torch.stack(centers)
