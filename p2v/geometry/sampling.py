"""Farthest point sampling (FPS)."""

import numpy as np
import torch
from torch import Tensor

from p2v.geometry.dispatch import Kernel, kernel_for
from p2v.geometry.points import squared_norm, take, tie_break
from p2v.hardware import full_precision, on_cpu

FIRST_PICKS = 32  # each of these changes most gaps, so rounds would be short
CANDIDATES = 512


def outermost(points: Tensor) -> Tensor:
    """The index of the point farthest from the centroid: a start that does not depend on point order."""
    return (squared_norm(points - points.mean(1, keepdim=True)) - tie_break(points)).argmax(1)


def random_start(points: Tensor) -> Tensor:
    return torch.randint(points.shape[1], points.shape[:1], device=points.device)


def farthest_points(points: Tensor, count: int, start: Tensor) -> Tensor:
    """(B, count) distinct indices, beginning at `start`, each the farthest from those before it."""
    points = points.detach()
    if torch.compiler.is_exporting():  # as one operator, which inference/export.py defines, and not a thousand
        return torch.ops.p2v.farthest_points(points, tie_break(points), start, count)
    if on_cpu(points):
        with full_precision(points):
            return _farthest_on_cpu(points, count, start)
    if kernel := kernel_for("farthest_points", points, count, _agrees):
        return kernel(points, count, start)
    return farthest_points_plain(points, count, start)


def farthest_points_plain(points: Tensor, count: int, start: Tensor) -> Tensor:
    gaps = torch.full_like(points[..., 0], torch.inf)
    picks = [start[:, None]]
    for _ in range(count - 1):
        last = points.gather(1, picks[-1][..., None].expand(-1, 1, 3))
        gaps = gaps.minimum(squared_norm(points - last)).scatter(1, picks[-1], -1.0)
        picks.append(gaps.argmax(1, keepdim=True))
    return torch.cat(picks, 1)


def _agrees(kernel: Kernel, points: Tensor, count: int) -> bool:
    start = outermost(points)
    return torch.equal(kernel(points, count, start), farthest_points_plain(points, count, start))


def _farthest_on_cpu(points: Tensor, count: int, start: Tensor) -> Tensor:
    """A point's gap is its distance to the nearest pick. Each round picks among the few points with the widest.

    Gaps only shrink, so a candidate is the true farthest point while its gap is no less than the widest
    one left out. All points then catch up with the round's picks at once.
    """
    points = points - points.mean(1, keepdim=True)  # products lose digits far from the origin
    squares, ones = squared_norm(points)[..., None], torch.ones_like(points[..., :1])
    # |p - q|² = [-2q, 1, |q|²] · [p, |p|², 1]
    sources = torch.cat([-2 * points, ones, squares], 2)
    targets = torch.cat([points.mT, squares.mT - tie_break(points), ones.mT], 1)
    gaps = torch.full_like(ones[..., 0], torch.finfo(points.dtype).max).scatter_(1, start[:, None], torch.inf)
    among_all = min(count, FIRST_PICKS) if points.shape[1] > 2 * CANDIDATES else count
    picks = _greedy_picks(sources, targets, gaps, among_all)
    while remaining := count - picks.shape[1]:
        widest = torch.from_numpy(np.argpartition(gaps.numpy(), -CANDIDATES - 1)[:, -CANDIDATES - 1 :])
        bar, candidates = gaps.gather(1, widest[:, :1])[:, 0].numpy(), widest[:, 1:]
        columns = targets.gather(2, candidates[:, None].expand(-1, 5, -1))
        chosen = _greedy_picks(take(sources, candidates), columns, gaps.gather(1, candidates), remaining, bar)
        chosen = candidates.gather(1, chosen)
        picks = torch.cat([picks, chosen], 1)
        if picks.shape[1] < count:
            _narrow(gaps.scatter_(1, chosen, -torch.inf), take(sources, chosen), targets)
    return picks


def _greedy_picks(sources: Tensor, targets: Tensor, gaps: Tensor, count: int, bar: np.ndarray | None = None) -> Tensor:
    """Up to `count` picks, until one cloud's widest gap falls below its `bar`. Narrows `gaps` in place."""
    rows, columns, widths = sources.flatten(0, 1)[:, None].numpy(), targets.numpy(), gaps.numpy()
    first, picks = np.arange(len(gaps)) * gaps.shape[1], []
    for _ in range(count):  # in NumPy, for its argmax and its lower cost per call
        best = widths.argmax(1) + first
        if bar is not None and (widths.take(best) < bar).any():
            break
        np.minimum(widths, (rows[best] @ columns)[:, 0], out=widths)
        widths.put(best, -np.inf)
        picks.append(best)
    return torch.from_numpy(np.stack(picks, 1) - first[:, None])


def _narrow(gaps: Tensor, sources: Tensor, targets: Tensor) -> None:
    """In pieces of 8 clouds by 16 picks, whose distances stay in the cache."""
    for gap, rows, columns in zip(gaps.split(8), sources.split(8), targets.split(8)):
        for piece in rows.split(16, 1):
            torch.minimum(gap, (piece @ columns).amin(1), out=gap)
