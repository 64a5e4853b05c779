"""What a model sees of a batch. Training, scoring, prediction, pictures and export all go through `view`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from p2v.data.batches import Batch, axes_of, width_of
from p2v.data.files.values import spans
from p2v.data.schema import Schema
from p2v.geometry.alignment import arranged
from p2v.geometry.points import bounding_sphere, squared_norm, take, tie_break
from p2v.geometry.sampling import farthest_points, random_start
from p2v.hardware import full_precision
from p2v.settings import Augment, Data

POSE_DOUBT = 0.1
POSE_WOBBLE = 0.03  # radians: about how far off a cloud's own axes come out
VALUE_SPREAD = 0.5  # colours and the like are brought to this deviation
SIZE_JITTER = 0.05  # in deviations of the data's sizes
SIZE_FEATURES = 8


def view(batch: Batch, data: Data, schema: Schema, augment: Augment | None = None) -> Batch:
    """The batch as a model's input: `points` (B, data.points, 3 or more), and `size` if it takes that.

    The coordinates lie within the unit sphere, and any other inputs follow them. With `augment` the view is
    drawn at random, per cloud. Without, it is repeatable, and `placed` brings any other point of a cloud into it.
    """
    with full_precision(batch["points"]):
        return _view(batch, data, schema, augment)


def _view(batch: Batch, data: Data, schema: Schema, augment: Augment | None) -> Batch:
    seen = _random_sample(batch, data) if augment else _fixed_sample(batch, data, schema.pool)
    points, turn = seen["points"], None
    if schema.needs_posing:
        turn = _pose(points, batch["axes"] if "axes" in batch else axes_of(batch, data, schema), schema, bool(augment))
        points = points @ turn.mT
    if schema.units:
        seen["size"] = _size_features(points, batch["metres"], schema, bool(augment))
    if augment:
        points, for_normals = _augmented(points, augment)
    else:
        seen["origin"], seen["radius"] = bounding_sphere(points)
        points, for_normals = (points - seen["origin"]) / seen["radius"], None
        seen |= {} if turn is None else {"turn": turn}
    if schema.use:
        points = torch.cat([points, _standardized(seen["values"].to(points.dtype), schema, [turn, for_normals])], 2)
    return {**seen, "points": points}


def for_whole_shapes(seen: Batch) -> Batch:
    """Only what a network reads of a view, which has the same sizes for any clouds."""
    return {name: seen[name] for name in ("points", "size") if name in seen}


def placed(points: Tensor, seen: Batch) -> Tensor:
    if "turn" in seen:
        with full_precision(points):
            points = points.to(seen["turn"].dtype) @ seen["turn"].mT
    return (points - seen["origin"]) / seen["radius"]


def unplaced(points: Tensor, seen: Batch) -> Tensor:
    points = points * seen["radius"] + seen["origin"]
    return points @ seen["turn"] if "turn" in seen else points


def _fixed_sample(batch: Batch, data: Data, pool: int) -> Batch:
    per_point = {name: batch[name][:, : width_of(data, pool)] for name in ("points", "values") if name in batch}
    sample: Batch = {name: rows[:, : data.points] for name, rows in per_point.items()}  # they come shuffled
    # In float64, near ties fall the same way in every batch. A GPU's kernels see one cloud at a time.
    points = per_point["points"]
    precision = torch.float64 if points.device.type == "cpu" else points.dtype
    if data.sampling == "farthest" and (torch.compiler.is_exporting() or points.shape[1] > data.points):
        points = points.to(precision)
        start = (squared_norm(points) - tie_break(points)).argmax(1)  # clouds are centered, whatever pads them
        index, has_more = farthest_points(points, data.points, start), (batch["count"] > data.points)[:, None, None]
        sample = {name: torch.where(has_more, take(rows, index), sample[name]) for name, rows in per_point.items()}
    return {**batch, **sample, "points": sample["points"].to(precision)}


def _random_sample(batch: Batch, data: Data) -> Batch:
    points = batch["points"]
    if points.shape[1] == data.points:
        return dict(batch)
    if data.sampling == "farthest":
        index = farthest_points(points, data.points, random_start(points))
    else:
        repeats = torch.arange(points.shape[1], device=points.device) >= batch["count"][:, None]
        index = (torch.rand_like(points[..., 0]) - repeats.float()).topk(data.points, sorted=False).indices
    parts = {"parts": batch["parts"].gather(1, index)} if "parts" in batch else {}
    taken: Batch = {name: take(batch[name], index) for name in ("points", "values") if name in batch}
    return batch | taken | parts


def _pose(points: Tensor, axes: Tensor, schema: Schema, at_random: bool) -> Tensor:
    """(B, 3, 3): the turn into each cloud's own pose."""
    axes, upright = axes.to(points.dtype), schema.orientation == "upright"
    if at_random:
        small = POSE_WOBBLE * torch.randn_like(axes[:, :1])
        small = F.pad(small[..., 1:2], (1, 1)) if upright else small
        axes = axes + torch.linalg.cross(small.expand_as(axes), axes)
    centered = points - points.mean(1, keepdim=True)
    return arranged(centered @ axes.mT, upright, POSE_DOUBT * at_random) @ axes


def _augmented(points: Tensor, augment: Augment) -> tuple[Tensor, Tensor]:
    """Scale each axis, center, fit the unit sphere, rotate about y. Also the matrix that does the same to normals."""
    stretch = torch.empty_like(points[:, :1]).uniform_(augment.scale_min, augment.scale_max)
    points, for_normals = points * stretch, torch.diag_embed(1 / stretch[:, 0])
    if augment.renormalize:
        center, radius = bounding_sphere(points)
        points = (points - center) / radius
    if augment.rotate:
        angle = torch.rand_like(points[:, :1, 0]) * math.tau
        points, for_normals = _about_y(points, angle), _about_y(for_normals, angle).mT
    if augment.shift:
        points = points + torch.empty_like(points[:, :1]).uniform_(-augment.shift, augment.shift)
    return points, for_normals


def _about_y(points: Tensor, angle: Tensor) -> Tensor:
    (x, y, z), cos, sin = points.unbind(2), angle.cos(), angle.sin()
    return torch.stack([x * cos + z * sin, y, z * cos - x * sin], 2)


def _standardized(values: Tensor, schema: Schema, matrices: list[Tensor | None]) -> Tensor:
    """Normals follow the points. Other numbers are measured against the training data; a missing one is average."""
    columns = []
    for name, span in spans(tuple(schema.use)).items():
        own = values[..., span]
        if name == "normals":
            for matrix in matrices:
                own = own if matrix is None else own @ matrix.mT
            columns.append(VALUE_SPREAD * F.normalize(own.nan_to_num(), dim=2))
            continue
        for column, (mean, deviation) in zip(own.split(1, 2), schema.value_moments[span]):
            columns.append(VALUE_SPREAD * ((column - mean) / deviation).nan_to_num(0, 0, 0))
    return torch.cat(columns, 2)


def _size_features(points: Tensor, metres: Tensor, schema: Schema, at_random: bool) -> Tensor:
    """(B, SIZE_FEATURES): the logarithms of a cloud's extents and radius, against those of the training data."""
    extents = (points.amax(1) - points.amin(1)) / 2
    logs = (torch.cat([extents + 0.02, torch.ones_like(extents[:, :1])], 1) * metres[:, None]).log()
    mean, deviation = schema.log_size[:2]
    overall = (logs[:, 3:] - mean) / deviation
    if at_random:
        overall = overall + SIZE_JITTER * torch.randn_like(overall)
    # Proportions are not measured in deviations of size, which may be tiny.
    each = overall + (logs[:, :3] - logs[:, 3:] + 0.7) / max(deviation, 0.7)
    waves = torch.cat([2 * overall, 5 * overall], 1).float()
    return torch.cat([each.float(), overall.float(), waves.sin(), waves.cos()], 1)
