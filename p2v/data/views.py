"""What a model sees of a batch: a random view in training, and a repeatable one everywhere else."""

import math

import torch
from torch import Tensor

from p2v.data.batches import Batch
from p2v.geometry.points import squared_norm, take, tie_break, unit_sphere
from p2v.geometry.sampling import farthest_points, random_start
from p2v.settings import Augment, Data


def training_view(batch: Batch, data: Data, augment: Augment) -> Batch:
    """Resample, scale each axis, center, fit the unit sphere, rotate about y. All drawn per cloud."""
    points = batch["points"]
    if points.shape[1] > data.points:
        if data.sampling == "farthest":
            index = farthest_points(points, data.points, random_start(points))
        else:
            repeats = torch.arange(points.shape[1], device=points.device) >= batch["count"][:, None]
            index = (torch.rand_like(points[..., 0]) - repeats.float()).topk(data.points, sorted=False).indices
        points = take(points, index)
        if "parts" in batch:
            batch = {**batch, "parts": batch["parts"].gather(1, index)}
    points = points * torch.empty_like(points[:, :1]).uniform_(augment.scale_min, augment.scale_max)
    if augment.renormalize:
        points = unit_sphere(points)
    if augment.rotate:
        angle = torch.rand_like(points[:, :1, 0]) * math.tau
        (x, y, z), cos, sin = points.unbind(2), angle.cos(), angle.sin()
        points = torch.stack([x * cos + z * sin, y, z * cos - x * sin], 2)
    if augment.shift:
        points = points + torch.empty_like(points[:, :1]).uniform_(-augment.shift, augment.shift)
    return {**batch, "points": points}


def precise(points: Tensor) -> Tensor:
    """In float64, near ties fall the same way in every batch. A GPU's kernels see one cloud at a time."""
    return points.double() if points.device.type == "cpu" else points


def vote_start(counts: Tensor, vote: int) -> Tensor:
    """Where sampling starts for a vote after the first: spread over the cloud by the golden ratio."""
    return (counts * (vote * 0.6180339887 % 1)).long()


def fixed_sample(batch: Batch, data: Data) -> Tensor:
    """(B, data.points, 3), in the store's coordinates."""
    points = precise(batch["points"])
    if points.shape[1] == data.points or data.sampling == "random":
        return points[:, : data.points]  # stored points are in shuffled order
    # Stored clouds are centered, and their padding must not move the centroid.
    start = (squared_norm(points) - tie_break(points)).argmax(1)
    sampled = take(points, farthest_points(points, data.points, start))
    return torch.where((batch["count"] > data.points)[:, None, None], sampled, points[:, : data.points])
