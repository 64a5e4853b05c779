"""Turning each cloud into a pose of its own, so that the way it lay makes no difference.

Principal axes alone tilt a chair by its proportions, and leave a cube anywhere. Made things have flat faces at
right angles, so the axes follow those where there are any, and the principal axes otherwise. Every step is a
proper rotation, so a mirror image stays one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from p2v.geometry.grouping import patches_around
from p2v.geometry.points import squared_norm, take, tie_break

ANCHORS, NEIGHBORS = 128, 24
SWEEPS = 3
SPREAD_WEIGHT = 0.05  # of the principal axes, against the faces


def own_axes(points: Tensor, upright: bool) -> Tensor:
    """(B, 3, 3): three axes of each centered cloud, as rows, in no particular order. `upright` keeps y."""
    anchors = points[:, :ANCHORS].contiguous()  # clouds come in shuffled order
    steps = patches_around(anchors, points, min(NEIGHBORS, points.shape[1])).flatten(1, 2)
    axes = _first_guess(points, upright)
    along_surface = axes @ F.normalize(steps, dim=2).mT  # (B, 3, M)
    covariance = axes @ points.mT @ points @ axes.mT
    covariance = covariance / squared_norm(points).sum(1)[:, None, None]
    for first, second in [(2, 0)] if upright else [(0, 1), (1, 2), (2, 0)] * SWEEPS:
        turn = _best_turn(along_surface, covariance, first, second)
        axes, along_surface, covariance = turn @ axes, turn @ along_surface, turn @ covariance @ turn.mT
    return axes


def _first_guess(points: Tensor, upright: bool) -> Tensor:
    """From the cloud's outermost points, so that it turns with the cloud, and with it all that follows."""

    def farthest(offsets: Tensor) -> Tensor:
        index = (squared_norm(offsets) - tie_break(offsets)).argmax(1, keepdim=True)
        return F.normalize(take(offsets, index), dim=2)

    y = F.pad(torch.ones_like(points[:, :1, :1]), (1, 1)) if upright else farthest(points)
    z = farthest(points - points @ y.mT * y)
    return torch.cat([torch.linalg.cross(y, z), y, z], 1)


def _best_turn(along_surface: Tensor, covariance: Tensor, first: int, second: int) -> Tensor:
    """(B, 3, 3): the turn within one plane that brings the surface's directions closest to the axes.

    As complex numbers, directions at right angles have the same fourth power. The turn is a fourth root of its mean.
    """
    real, imaginary = _squared(*_squared(along_surface[:, first], along_surface[:, second]))
    spread = _squared(covariance[:, first, first] - covariance[:, second, second], 2 * covariance[:, first, second])
    cos, sin = real.mean(1) + SPREAD_WEIGHT * spread[0], imaginary.mean(1) + SPREAD_WEIGHT * spread[1]
    for _ in range(2):  # adding its length halves a number's angle
        cos = cos + (cos.square() + sin.square()).sqrt() + 1e-12
    cos, sin = F.normalize(torch.stack([cos, sin]), dim=0, eps=1e-30)
    entries = {(first, first): cos, (second, second): cos, (first, second): sin, (second, first): -sin}
    rows = [entries.get((row, column), torch.full_like(cos, row == column)) for row in range(3) for column in range(3)]
    return torch.stack(rows, 1).unflatten(1, (3, 3))


def _squared(real: Tensor, imaginary: Tensor) -> tuple[Tensor, Tensor]:
    return real * real - imaginary * imaginary, 2 * real * imaginary


def arranged(points: Tensor, upright: bool, doubt: float = 0) -> Tensor:
    """(B, 3, 3): the quarter turns that put a cloud's longest axis first, and its tails on the positive side.

    In training, `doubt` blurs both comparisons, so that a model learns both poses of a shape that is near a tie.
    """
    columns = points.mT.contiguous()
    spread = columns.square().mean(2) + 1e-12
    skew, length = (columns**3).mean(2) / (spread + 0.003) ** 1.5, spread.log() / 2
    if doubt:
        skew, length = skew + doubt * torch.randn_like(skew), length + doubt * torch.randn_like(length)
    axis = torch.arange(3, device=points.device)
    length = length - 1e-9 * axis
    if upright:
        length = torch.where(axis == 1, (length[:, :1] + length[:, 2:]) / 2, length)
        skew = torch.where(axis == 1, 1e9, skew)
    rank = (length[:, None] > length[:, :, None]).sum(2)
    turn = (rank[:, None] == axis[:, None]) * torch.where(skew < 0, -1, 1).to(points.dtype)[:, None]
    # If that mirrors the cloud, the axis with the least to say gives way.
    handedness = (torch.linalg.cross(turn[:, 0], turn[:, 1]) * turn[:, 2]).sum(1, keepdim=True)
    return turn * torch.where(axis == skew.abs().argmin(1, keepdim=True), handedness, 1)[:, None]
