"""What a model sees of a batch. Training, scoring, prediction, pictures and export all go through `view`."""

import math

import torch
from torch import Tensor

from p2v.data.batches import Batch, width_of
from p2v.geometry.points import bounding_sphere, squared_norm, take, tie_break, unit_sphere
from p2v.geometry.sampling import farthest_points, random_start
from p2v.settings import Augment, Data


def view(batch: Batch, data: Data, pool: int, augment: Augment | None = None) -> Batch:
    """The batch with `points` (B, data.points, 3), within the unit sphere.

    With `augment` the view is drawn at random, per cloud. Without, it is repeatable, and `placed` brings
    any other point of a cloud into it.
    """
    if augment:
        return _augmented(_random_sample(batch, data), augment)
    points = _fixed_sample(batch["points"][:, : width_of(data, pool)], batch["count"], data)
    origin, radius = bounding_sphere(points)
    return {**batch, "points": (points - origin) / radius, "origin": origin, "radius": radius}


def placed(points: Tensor, seen: Batch) -> Tensor:
    return (points - seen["origin"]) / seen["radius"]


def _fixed_sample(points: Tensor, count: Tensor, data: Data) -> Tensor:
    # In float64, near ties fall the same way in every batch. A GPU's kernels see one cloud at a time.
    precision = torch.float64 if points.device.type == "cpu" else points.dtype
    first = points[:, : data.points].to(precision)  # stored points are in shuffled order
    if data.sampling == "random" or (not torch.compiler.is_exporting() and points.shape[1] == data.points):
        return first
    points = points.to(precision)
    start = (squared_norm(points) - tie_break(points)).argmax(1)  # clouds are centered, whatever pads them
    sampled = take(points, farthest_points(points, data.points, start))
    return torch.where((count > data.points)[:, None, None], sampled, first)


def _random_sample(batch: Batch, data: Data) -> Batch:
    points = batch["points"]
    if points.shape[1] == data.points:
        return batch
    if data.sampling == "farthest":
        index = farthest_points(points, data.points, random_start(points))
    else:
        repeats = torch.arange(points.shape[1], device=points.device) >= batch["count"][:, None]
        index = (torch.rand_like(points[..., 0]) - repeats.float()).topk(data.points, sorted=False).indices
    parts = {"parts": batch["parts"].gather(1, index)} if "parts" in batch else {}
    return {**batch, "points": take(points, index), **parts}


def _augmented(batch: Batch, augment: Augment) -> Batch:
    """Scale each axis, center, fit the unit sphere, rotate about y."""
    points = batch["points"]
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
