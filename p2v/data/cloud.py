"""Cleaning one cloud, so that units, offset, order, repeats and stray points make no difference."""

import functools
import hashlib
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from p2v.errors import P2VError

MIN_POINTS = 32
MAX_POINTS = 200_000_000
STRAY_GAP = 3  # strays lie this many times farther out than everything else
STRAY_SHARE = 0.02
SHUFFLE_STEP, SHUFFLE_MODULUS = 2654435761, 2**32  # the golden ratio

# Rotations, as (source axes, signs): swapping two axes alone would mirror the shape.
TO_Y_UP = {"x": ([1, 0, 2], [-1, 1, 1]), "y": ([0, 1, 2], [1, 1, 1]), "z": ([0, 2, 1], [1, 1, -1])}


@dataclass
class Geometry:
    """What a file holds."""

    points: np.ndarray  # (N, 3)
    faces: np.ndarray | None = None  # (F, 3)
    labels: np.ndarray | None = None  # (N,)


@dataclass
class Cloud:
    points: np.ndarray  # (N, 3) float32: y-up, within the unit sphere, in a shuffled but canonical order
    labels: np.ndarray | None
    center: np.ndarray  # of the original coordinates
    radius: float
    key: int  # equal for copies of a shape
    dropped: Counter[str] = field(default_factory=Counter)


def turned(points: np.ndarray, up: str | None) -> np.ndarray:
    """(..., 3) from the files' axes to y-up."""
    axes, signs = TO_Y_UP[up or "y"]
    return points[..., axes] * np.array(signs, points.dtype) if up in ("x", "z") else points


def turned_back(points: np.ndarray, up: str | None) -> np.ndarray:
    axes, signs = TO_Y_UP[up or "y"]  # each rotation's axes are their own inverse
    return (points * np.array(signs, points.dtype))[..., axes] if up in ("x", "z") else points


def normalize(points: np.ndarray, center: np.ndarray, radius: float, up: str | None) -> np.ndarray:
    return turned(((points - center) / radius).astype(np.float32), up)


def clean(geometry: Geometry, up: str | None, pool: int, keep_all: bool = False) -> Cloud:
    """The one path from raw coordinates to what models see: `pool` points, or all with `keep_all`."""
    # Turn first, so that the canonical order is that of the upright cloud.
    points, labels = turned(_as_coordinates(geometry.points), up), geometry.labels
    dropped: Counter[str] = Counter()
    is_mesh = geometry.faces is not None and len(geometry.faces) > 0
    if is_mesh:
        assert geometry.faces is not None
        points, nearest_vertex, face_centers = sample_surface(points, geometry.faces, pool)
        labels = None if labels is None else labels[nearest_vertex]
    columns = np.ascontiguousarray(points.T)  # NumPy is far faster along long rows
    finite = np.flatnonzero(np.isfinite(columns).all(0))
    dropped["not finite"] = len(points) - len(finite)
    kept = finite  # a mesh's samples already have a canonical order, which rounding upsets less than sorting
    if not is_mesh:
        order, first = _sorted(columns[:, finite] if dropped["not finite"] else columns)
        kept = finite[order[first]]
    dropped["repeated"] = len(finite) - len(kept)
    _check_count(len(kept), len(points), len(finite))
    columns = columns.take(kept, axis=1)
    near = _not_stray(columns)
    dropped["stray"] = int((~near).sum())
    if dropped["stray"]:
        columns, kept = columns[:, near], kept[near]
        _check_count(len(kept), len(points), len(finite))
    center = columns.mean(1)
    radius = _radius(columns, center)
    shuffle = _shuffle(len(kept), len(kept) if keep_all else pool)
    upright = normalize(columns.take(shuffle, axis=1).T, center, radius, None)
    labels = None if labels is None else labels[kept[shuffle]]
    key = _key(turned_back(face_centers if is_mesh else columns.T, up).T)
    return Cloud(upright, labels, turned_back(center, up), radius, key, +dropped)


def as_published(geometry: Geometry, pool: int) -> Cloud:
    """A benchmark's cloud: moved and scaled, but every point stays."""
    points = _as_coordinates(geometry.points)
    if not np.isfinite(points).all():
        return clean(geometry, None, pool, geometry.labels is not None)
    _check_count(len(points), len(points), len(points))
    columns = np.ascontiguousarray(points.T)
    center = columns.mean(1)
    radius = _radius(columns, center)
    if geometry.labels is None:
        return Cloud(normalize(points[:pool], center, radius, None), None, center, radius, _key(columns))
    shuffle = _shuffle(len(points), len(points))  # files may list one part after another
    return Cloud(
        normalize(points[shuffle], center, radius, None), geometry.labels[shuffle], center, radius, _key(columns)
    )


def _key(columns: np.ndarray) -> int:
    """A hash of rounded second and third moments, which units, offset, order and thinning do not change."""
    centered = columns - columns.mean(1, keepdims=True)
    centered /= max(centered.max(), -centered.min()) or 1
    moments = np.concatenate([centered @ centered.T, np.square(centered) @ centered.T]) / columns.shape[1]
    rounded = np.floor(moments * 19_997 + 0.318).astype("<i4")  # round values lie on no boundary
    return int.from_bytes(hashlib.sha256(rounded.tobytes() + b"%d" % columns.shape[1]).digest()[:7], "big")


def _shuffle(count: int, wanted: int) -> np.ndarray:
    """The start of an order in which every prefix is spread evenly. Plain arithmetic, so ONNX can follow."""
    keys = np.arange(count) * SHUFFLE_STEP % SHUFFLE_MODULUS
    chosen = np.argpartition(keys, wanted)[:wanted] if wanted < count else np.arange(count)
    return chosen[np.argsort(keys[chosen])]


def _as_coordinates(points: np.ndarray) -> np.ndarray:
    if points.ndim != 2 or points.shape[1] < 3 or points.dtype.kind not in "fiu":
        raise P2VError(f"needs numbers of shape (points, 3 or more), not {points.dtype} of shape {points.shape}")
    if len(points) == 3 and points.shape[1] >= MIN_POINTS:
        raise P2VError(f"has shape {points.shape}; transpose it to (points, 3)")
    check_limit(len(points))
    return points[:, :3].astype(np.float64, copy=False)


def check_limit(count: int) -> None:
    if count > MAX_POINTS:
        raise P2VError(f"has {count:,} points, and the limit is {MAX_POINTS:,}; split or thin it")


def _check_count(usable: int, total: int, finite: int) -> None:
    if not finite:
        raise P2VError("has no finite points" if total else "has no points")
    if usable == 1 and finite > 1:
        raise P2VError(f"has {finite:,} points that are all identical")
    if usable < MIN_POINTS:
        raise P2VError(f"has only {usable} usable points, and a shape needs at least {MIN_POINTS}")


def _radius(columns: np.ndarray, center: np.ndarray) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        radius = float(np.sqrt(_squared_distances(columns, center).max()))
    if not 0 < radius < np.inf:
        raise P2VError("has points that are all identical, or coordinates too extreme to measure")
    return radius


def _squared_distances(columns: np.ndarray, point: np.ndarray) -> np.ndarray:
    x, y, z = (np.square(column - value) for column, value in zip(columns, point))
    return x + y + z


def _sorted(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order by x, y and z, which units and offset do not change, and where in it a new point begins."""
    order = np.argsort(columns[0])
    tied = np.flatnonzero(np.diff(columns[0][order]) == 0)
    first = np.ones(len(order), bool)
    if len(tied):  # lexsort is slow, so it sees only the points that need it
        involved = np.zeros(len(order), bool)
        involved[tied] = involved[tied + 1] = True
        rows = order[involved]
        order[involved] = rows[np.lexsort(columns[::-1].take(rows, axis=1))]
        same = (columns.take(order[tied], axis=1) == columns.take(order[tied + 1], axis=1)).all(0)
        first[tied[same] + 1] = False
    return order, first


def _not_stray(columns: np.ndarray) -> np.ndarray:
    """Strays are the few points beyond a wide empty shell. A cable or pole leaves no such gap."""
    count = columns.shape[1]
    with np.errstate(over="ignore"):
        distances = _squared_distances(columns, np.partition(columns, count // 2)[:, count // 2])
        inner = count - 1 - max(3, int(STRAY_SHARE * count))
        outer = np.sort(np.partition(distances, inner)[inner:])
        gaps = np.flatnonzero(outer[1:] > STRAY_GAP**2 * outer[:-1])
    return distances <= (outer[gaps[0]] if len(gaps) else np.inf)


def sample_surface(vertices: np.ndarray, faces: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Points spread by area, the nearest vertex of each, and the faces' centers. The faces' order is immaterial."""
    if faces.min() < 0 or faces.max() >= len(vertices):
        raise P2VError("has faces that name vertices it lacks; export it again")
    order, first = _sorted(vertices.T)
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.cumsum(first) - 1
    faces = np.sort(ranks[faces], axis=1)
    face_order, new_face = _sorted(faces.T)
    faces = order[first][faces[face_order[new_face]]]
    a, b, c = (vertices[corner] for corner in faces.T)
    with np.errstate(all="ignore"):
        areas = np.nan_to_num(np.linalg.norm(np.cross(b - a, c - a), axis=1), posinf=0)
        centers, areas = (a + b + c)[areas > 0] / 3, areas.cumsum()
    if not areas[-1] > 0:
        raise P2VError("is a mesh with no area")
    along, u, v = _uniform(3, count)
    chosen = np.searchsorted(areas, (np.arange(count) + along) / count * areas[-1])
    weights = np.stack([1 - np.sqrt(u), np.sqrt(u) * (1 - v), np.sqrt(u) * v], 1)
    points = a[chosen] + weights[:, 1:2] * (b - a)[chosen] + weights[:, 2:] * (c - a)[chosen]
    return points, faces[chosen, weights.argmax(1)], centers


@functools.lru_cache(8)
def _uniform(rows: int, count: int) -> np.ndarray:
    return np.random.default_rng(0).random((rows, count))


def densify(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A sparse cloud filled in to `count` points, and the original point that each one stems from.

    New points lie 20 to 60% of the way to one of the 12 nearest. Shorter steps leave clumps, which
    look like nothing that a model has seen.
    """
    size = len(points)
    parents = np.arange(count) % size
    new = parents[size:]
    exact = points.astype(np.float64)
    nearest = np.argsort(np.square(exact).sum(1) - 2 * exact[: count - size] @ exact.T)[:, 1:13]
    pick, along = _uniform(2, count - size)
    towards = nearest[new, (pick * 12).astype(int)]
    added = points[new] + (points[towards] - points[new]) * (0.2 + 0.4 * along[:, None]).astype(np.float32)
    return np.concatenate([points, added]), parents
