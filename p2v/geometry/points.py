"""Small operations on batches of points."""

import torch
from torch import Tensor


def take(rows: Tensor, index: Tensor) -> Tensor:
    """(B, N, C) rows at (B, ...) indices -> (B, ..., C)."""
    batch, count, channels = rows.shape
    first = torch.arange(batch, device=rows.device).view(-1, *[1] * (index.ndim - 1)) * count
    return rows.flatten(0, 1).index_select(0, (index + first).flatten()).view(*index.shape, channels)


def squared_norm(points: Tensor) -> Tensor:
    x, y, z = points.unbind(-1)  # several times faster than a sum over three channels
    return x * x + y * y + z * z


def bounding_sphere(points: Tensor) -> tuple[Tensor, Tensor]:
    """The centroid (B, 1, 3), and the radius around it (B, 1, 1)."""
    center = points.mT.contiguous().mean(2)[:, None]
    return center, squared_norm(points - center).amax(1).sqrt()[:, None, None]


def unit_sphere(points: Tensor) -> Tensor:
    center, radius = bounding_sphere(points)
    return (points - center) / radius


def tie_break(points: Tensor) -> Tensor:
    """(N,) to add to float64 squared distances, so that order and not rounding settles a tie."""
    return torch.arange(points.shape[1], device=points.device, dtype=points.dtype) * 2.0**-46
