"""Nearest neighbors: patches around centers, and interpolation back from centers."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from p2v.geometry.dispatch import Kernel, kernel_for
from p2v.geometry.points import squared_norm, take, tie_break
from p2v.hardware import full_precision, on_cpu


def nearest_points(queries: Tensor, points: Tensor, count: int) -> Tensor:
    """(B, Q, count) indices of each query's nearest points, in no order."""
    queries, points = queries.detach(), points.detach()
    if kernel := kernel_for("nearest_points", points, count, _agrees):
        return kernel(queries, points, count)
    if torch.compiler.is_exporting():  # the batch size is unknown
        return nearest_points_plain(queries, points, count)
    distances_held = 2**19 if on_cpu(points) else 2**25
    clouds = max(1, distances_held // (queries.shape[1] * points.shape[1]))
    pieces = zip(queries.split(clouds), points.split(clouds))
    return torch.cat([nearest_points_plain(*piece, count) for piece in pieces])


def nearest_points_plain(queries: Tensor, points: Tensor, count: int) -> Tensor:
    with full_precision(points):  # |q|² is the same for all of a query's candidates, so it is left out
        ranks = torch.baddbmm((squared_norm(points) + tie_break(points))[:, None], -2 * queries, points.mT)
    if on_cpu(points):  # NumPy selects with SIMD
        return torch.from_numpy(np.argpartition(ranks.numpy(), count - 1)[..., :count].copy())
    return ranks.topk(count, largest=False, sorted=False).indices


def _agrees(kernel: Kernel, points: Tensor, count: int) -> bool:
    queries = points[:, :8].contiguous()
    fast, plain = (
        squared_norm(take(points, search(queries, points, count)) - queries[:, :, None]).sort().values
        for search in (kernel, nearest_points_plain)
    )
    return torch.equal(fast, plain)


def patches_around(centers: Tensor, points: Tensor, size: int) -> Tensor:
    """(B, T, K, 3): each center's nearest points, relative to it. Further channels come along as they are."""
    patches = take(points, nearest_points(centers, points[..., :3], size))
    return patches - F.pad(centers, (0, points.shape[2] - 3))[:, :, None]


def nearest_centers(centers: Tensor, points: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """(B, N, 3) indices of each point's 3 nearest centers, and their weights by inverse squared distance."""
    index = nearest_points(points, centers, 3)
    weights = 1 / (squared_norm(take(centers, index) - points[:, :, None]) + epsilon)
    return index, weights / weights.sum(2, keepdim=True)


def interpolate(features: Tensor, centers: Tensor, points: Tensor, epsilon: float = 2.0**-23) -> Tensor:
    """(B, T, C) -> (B, N, C)."""
    index, weights = nearest_centers(centers, points, epsilon)
    weights = weights.to(features.dtype)
    # As a matrix product, neither pass builds (B, N, 3, C).
    return weights.new_zeros(*points.shape[:2], centers.shape[1]).scatter_(2, index, weights) @ features
