"""Triton kernels. Each program keeps one cloud in registers, so no distance reaches memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _load_cloud(cloud: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.arange(0, BLOCK)
    real = index < size
    x = tl.load(cloud + 3 * index, real, 0.0)
    y = tl.load(cloud + 3 * index + 1, real, 0.0)
    z = tl.load(cloud + 3 * index + 2, real, 0.0)
    return index, real, x, y, z


@triton.jit
def _squared_distances(x: tl.tensor, y: tl.tensor, z: tl.tensor, point: tl.tensor) -> tl.tensor:
    dx, dy, dz = x - tl.load(point), y - tl.load(point + 1), z - tl.load(point + 2)
    return dx * dx + dy * dy + dz * dz


@triton.jit(do_not_specialize=["size"])
def farthest_kernel(
    points: tl.tensor,
    starts: tl.tensor,
    picks: tl.tensor,
    size: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    cloud = points + row * size * 3
    index, real, x, y, z = _load_cloud(cloud, size, BLOCK)
    gaps = tl.where(real, float("inf"), -2.0)
    pick = tl.load(starts + row).to(tl.int32)
    for step in range(COUNT):
        tl.store(picks + row * COUNT + step, pick)
        gaps = tl.where(index == pick, -1.0, tl.minimum(gaps, _squared_distances(x, y, z, cloud + 3 * pick)))
        pick = tl.minimum(tl.argmax(gaps, 0), size - 1)  # in range even if the cloud holds NaN


@triton.jit(do_not_specialize=["per_cloud", "size"])
def nearest_kernel(
    queries: tl.tensor,
    points: tl.tensor,
    picks: tl.tensor,
    per_cloud: tl.tensor,
    size: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    index, real, x, y, z = _load_cloud(points + row // per_cloud * size * 3, size, BLOCK)
    distances = tl.where(real, _squared_distances(x, y, z, queries + 3 * row), float("inf"))
    for step in range(COUNT):
        pick = tl.minimum(tl.argmin(distances, 0), size - 1)
        tl.store(picks + row * COUNT + step, pick)
        distances = tl.where(index == pick, float("inf"), distances)


def launch_options(size: int, count: int) -> dict[str, int]:
    block = triton.next_power_of_2(size)
    return {"COUNT": count, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


def farthest_points(points: Tensor, count: int, start: Tensor) -> Tensor:
    batch, size, _ = points.shape
    picks = points.new_empty(batch, count, dtype=torch.int64)
    farthest_kernel[(batch,)](_packed(points), start.contiguous(), picks, size, **launch_options(size, count))
    return picks


def nearest_points(queries: Tensor, points: Tensor, count: int) -> Tensor:
    (batch, per_cloud, _), size = queries.shape, points.shape[1]
    picks = points.new_empty(batch, per_cloud, count, dtype=torch.int64)
    nearest_kernel[(batch * per_cloud,)](
        _packed(queries), _packed(points), picks, per_cloud, size, **launch_options(size, count)
    )
    return picks


def _packed(points: Tensor) -> Tensor:
    return points.float().contiguous()
