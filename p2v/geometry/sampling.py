"""Farthest point sampling (FPS)."""

import numpy as np
import torch
from torch import Tensor

from p2v.geometry.dispatch import Kernel, kernel_for
from p2v.geometry.points import squared_norm, tie_break
from p2v.hardware import full_precision, on_host


def outermost(points: Tensor) -> Tensor:
    """The index of the point farthest from the centroid: a start that does not depend on point order."""
    return (squared_norm(points - points.mean(1, keepdim=True)) - tie_break(points)).argmax(1)


def random_start(points: Tensor) -> Tensor:
    return torch.randint(points.shape[1], points.shape[:1], device=points.device)


def farthest_points(points: Tensor, count: int, start: Tensor) -> Tensor:
    """(B, count) distinct indices, beginning at `start`, each the farthest from those before it."""
    if on_host(points):
        with full_precision(points):
            return _farthest_on_host(points, count, start)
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


def _farthest_on_host(points: Tensor, count: int, start: Tensor) -> Tensor:
    """Three passes per pick: |p - q|² = [-2q, 1, |q|²] · [p, |p|², 1], a minimum, and NumPy's argmax."""
    batch, size, _ = points.shape
    points = points.detach() - points.mean(1, keepdim=True)  # products lose digits far from the origin
    squares, ones = squared_norm(points)[..., None], points.new_ones(batch, size, 1)
    targets = torch.cat([points.mT, squares.mT - tie_break(points), ones.mT], 1)  # (B, 5, N)
    sources = torch.cat([-2 * points, ones, squares], 2).view(-1, 1, 5).numpy()
    gaps, distances = torch.full_like(ones.mT, torch.inf), points.new_empty(batch, 1, size)
    gap_array, first = gaps.view(batch, size).numpy(), np.arange(batch) * size
    picks = np.empty((count, batch), np.int64)
    picks[0] = start.numpy()
    for step in range(1, count):
        last = picks[step - 1] + first
        torch.bmm(torch.from_numpy(sources[last]), targets, out=distances)
        torch.minimum(gaps, distances, out=gaps)
        gap_array.put(last, -np.inf)
        gap_array.argmax(1, out=picks[step])
    return torch.from_numpy(picks.T.copy())
