"""Cleaning one cloud, so that units, offset, order, repeats and stray points make no difference."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from p2v.data.files.content import Content
from p2v.data.files.frame import Frame, turned, turned_back
from p2v.data.files.options import METRES, MIN_POINTS, POOL, FileOptions
from p2v.data.files.ordering import even_order, outward_order, sorted_order, squared_distances
from p2v.data.files.parts import UNLABELLED, Parts
from p2v.data.files.signatures import exact_key, signature
from p2v.data.files.surface import Sample, Surface
from p2v.data.files.values import lacking, point_values, unused_inputs
from p2v.errors import P2VError
from p2v.geometry.bodies import Body

STRAY_GAP = 3  # strays lie this many times farther out than everything else
STRAY_SHARE = 0.02
CLUSTER_POINTS = 6  # so many, close together, are a detached part
METRES_PER_DEGREE = 111_319.49


class Identity(NamedTuple):
    key: int
    signature: np.ndarray


@dataclass
class Cloud:
    points: np.ndarray  # (N, 3) float32: y-up, within the unit sphere, in a shuffled but canonical order
    parts: np.ndarray | None  # (N,). A cloud with part labels keeps all its points
    values: np.ndarray | None  # (N, F) float32: the inputs that --use names
    frame: Frame
    bounds: np.ndarray  # (2, 3): the least and greatest coordinates in the file, without what was dropped
    orientation: str  # what may be taken for granted about how it lies
    metres: float  # the radius of the unit sphere; NaN if the units are unknown
    millimetres: float  # that radius again, where files without units count as millimetres, as in CAD
    identity: Identity | None  # only a store needs it
    dropped: dict[str, int] = field(default_factory=dict)  # points, by reason
    facts: list[str] = field(default_factory=list)  # what the file was taken to be
    label_choices: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # inputs that the file has and nobody asked for
    surface: Surface | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        """All that it has for each point."""
        every = {"points": self.points, "parts": self.parts, "values": self.values}
        return {name: array for name, array in every.items() if array is not None}

    def body(self) -> tuple[Body, np.ndarray]:
        """Its geometry, and a signature that its copies and mirror images of any size come close to."""
        if not self.surface:
            unhanded = signature(self.points.T.astype(np.float64), handed=False)
            return Body(self.points[:POOL], np.zeros((0, 3), np.int32), self.millimetres), unhanded
        vertices, faces = self.surface.mesh()
        points = ((vertices - self.frame.center) / self.frame.radius).astype(np.float32)
        body = Body(points, np.ascontiguousarray(faces, np.int32), self.millimetres)
        return body, signature(*self.surface.quadrature(), handed=False)


def clean(content: Content, parts: Parts, options: FileOptions, identify: bool = False) -> Cloud:
    """The one path from raw coordinates to what models see."""
    stretch = _stretch(content)
    # Turn first, so that the canonical order is that of the upright cloud.
    points, labels = turned(content.points * stretch, options.up), parts.labels
    dropped: Counter[str] = Counter()
    if content.faces is not None and len(content.faces):
        surface = Surface(points, content.faces, bool(options.aligned))
        sample = surface.sample(options.pool)
        points, values = sample.points, _surface_values(content, options, surface, sample)
        labels = None if labels is None else labels[sample.faces] if parts.per_face else sample.nearest(labels)
        kept = np.arange(len(points))  # these have a canonical order already, which rounding upsets less
    else:
        surface, kept = None, _distinct(points, usable_points(content, dropped), dropped)
        values = _cloud_values(content, options)
    columns = np.ascontiguousarray(points.T).take(kept, axis=1)  # NumPy is far faster along long rows
    stray = _strays(columns)
    if labels is not None:
        stray &= labels[kept] == UNLABELLED
    if stray.any():
        dropped["stray"], columns, kept = int(stray.sum()), columns[:, ~stray], kept[~stray]
    _check_count(len(kept))
    if not surface and not content.in_degrees:
        _check_units(turned_back(columns[:, :: 1 + len(kept) // 256].T, options.up))

    if not surface and not options.aligned:
        outward = outward_order(columns, columns.mean(1))
        columns, kept = columns.take(outward, axis=1), kept[outward]

    center = columns.mean(1)
    frame = Frame(stretch, options.up, center, _radius(columns, center))
    order = even_order(len(kept), options.pool if labels is None else len(kept))
    return Cloud(
        points=((columns.take(order, axis=1).T - center) / frame.radius).astype(np.float32),
        parts=None if labels is None else labels[kept[order]],
        values=_joined(values, kept[order]),
        frame=frame,
        bounds=_bounds(np.ascontiguousarray(surface.mesh()[0].T) if surface else columns, frame),
        orientation=options.orientation,
        metres=_metres(frame, content, options.units),
        millimetres=1000 * _metres(frame, content, options.units or "mm"),
        identity=_identity(columns, surface, options.up) if identify else None,
        dropped=dict(+dropped),
        facts=_facts(content, parts, options),
        label_choices=parts.choices,
        unused=unused_inputs(content, options),
        surface=surface,
    )


def as_published(content: Content, parts: Parts, options: FileOptions, identify: bool = False) -> Cloud:
    """A benchmark's cloud: moved and scaled, but every point stays."""
    points = content.points.astype(np.float64)
    if not np.isfinite(points).all():
        return clean(content, parts, options, identify)
    _check_count(len(points))
    columns = np.ascontiguousarray(points.T)
    center = columns.mean(1)
    frame = Frame(np.ones(3), "y", center, _radius(columns, center))
    # Files with labels may list one part after another.
    order = slice(options.pool) if parts.labels is None else even_order(len(points), len(points))
    return Cloud(
        points=frame.to_cloud(points[order]),
        parts=None if parts.labels is None else parts.labels[order],
        values=_joined(_cloud_values(content, options), order),
        frame=frame,
        bounds=_bounds(columns, frame),
        orientation=options.orientation,
        metres=_metres(frame, content, options.units),
        millimetres=1000 * _metres(frame, content, options.units or "mm"),
        identity=_identity(columns, None, "y") if identify else None,
    )


def _bounds(columns: np.ndarray, frame: Frame) -> np.ndarray:
    return np.sort(turned_back(np.stack([columns.min(1), columns.max(1)]), frame.up) / frame.stretch, 0)


def _cloud_values(content: Content, options: FileOptions) -> list[np.ndarray]:
    found = []
    for name in options.inputs:
        if (values := point_values(name, content.columns, len(content.points))) is None:
            raise lacking(name, content)
        found.append(turned(values, options.up) if name == "normals" else values)
    return found


def _surface_values(content: Content, options: FileOptions, surface: Surface, sample: Sample) -> list[np.ndarray]:
    found = []
    for name in options.inputs:
        if name == "normals":
            found.append(surface.normals(sample))
        elif (values := point_values(name, content.columns, len(content.points))) is not None:
            found.append(sample.blended(values))
        elif (values := point_values(name, content.face_columns, len(surface.file_faces))) is not None:
            found.append(values[sample.faces])
        else:
            raise lacking(name, content)
    return found


def _joined(values: list[np.ndarray], rows: np.ndarray | slice) -> np.ndarray | None:
    return np.concatenate([own[rows] for own in values], 1).astype(np.float32) if values else None


def _metres(frame: Frame, content: Content, units: str | None) -> float:
    """What a format states wins over what is said of all files. Without --units, size plays no part."""
    stated = 1.0 if content.in_degrees else content.metres
    return frame.radius * (stated or METRES[units]) if units else math.nan


def _identity(columns: np.ndarray, surface: Surface | None, up: str | None) -> Identity:
    key = exact_key(turned_back(surface.face_centers() if surface else columns.T, up).T)
    return Identity(key, signature(*surface.quadrature()) if surface else signature(columns))


def usable_points(content: Content, dropped: Counter[str]) -> np.ndarray:
    """(N,) whether a point is a measurement at all. The others are counted in `dropped`."""
    x, y, z = content.points.T
    usable = np.ones(len(x), bool)
    finite = np.isfinite(x) & np.isfinite(y) & np.isfinite(z)
    for reason, ruled_out in {"not finite": ~finite, **content.invalid}.items():
        dropped[reason] = int((usable & ruled_out).sum())
        usable &= ~ruled_out
    if not finite.any():
        raise P2VError("has no finite points" if len(x) else "has no points")
    if not usable.any():
        raise P2VError(f"has only points that it marks as {' or '.join(content.invalid)}")
    return usable


def _distinct(points: np.ndarray, usable: np.ndarray, dropped: Counter[str]) -> np.ndarray:
    """The rows of the usable points, each point once, in canonical order."""
    rows = np.flatnonzero(usable)
    order, is_new = sorted_order(np.ascontiguousarray(points.T)[:, rows])
    kept = rows[order[is_new]]
    if len(kept) == len(rows):
        return kept
    if len(kept) == 1:
        raise P2VError(f"has {len(rows):,} points that are all identical")
    repeats = np.diff(np.flatnonzero(is_new), append=len(rows))
    # Depth cameras write 0 0 0 for a pixel that saw nothing. A true point there repeats no more than others do.
    at_origin = ~points[kept].any(1)
    if repeats[at_origin].sum() > repeats[~at_origin].max():
        dropped["without depth (0 0 0)"] = int(repeats[at_origin].sum())
        kept, repeats = kept[~at_origin], repeats[~at_origin]
    dropped["repeated"] = int(repeats.sum()) - len(kept)
    return kept


def _stretch(content: Content) -> np.ndarray:
    if not content.in_degrees:
        return np.array([1, 1, content.height_scale], np.float64)
    latitude = np.radians(np.nanmedian(content.points[:, 1]))
    return np.array([METRES_PER_DEGREE * np.cos(latitude), METRES_PER_DEGREE, content.height_scale])


def _check_units(points: np.ndarray) -> None:
    """Degrees beside metres make a needle, far from the origin."""
    if abs(points[0, 0]) > 360 or abs(points[0, 1]) > 180:
        return
    x, y, z = points.max(0) - points.min(0)
    slenderness = 100 if max(x, y) < 0.02 else 1000  # a pole may be 100 times as high as wide, but hardly 2 cm wide
    if min(x, y) > 0 and max(x, y) < min(z, np.abs(points[0, :2]).max()) / slenderness:
        raise P2VError(
            "seems to hold longitude and latitude beside a height; project it to metres, or for a table "
            "say which is which, as in --columns lon,lat,z"
        )


def _facts(content: Content, parts: Parts, options: FileOptions) -> list[str]:
    facts = [f"points from {content.source}"] if content.source else []
    facts += ["degrees turned into metres"] if content.in_degrees else []
    facts += ["units that the file states"] if content.metres and options.units else []
    return facts + ([] if parts.labels is None else [f"part labels from {parts.column}"])


def _check_count(usable: int) -> None:
    if usable < MIN_POINTS:
        raise P2VError(f"has only {usable} usable points, and a shape needs at least {MIN_POINTS}")


def _radius(columns: np.ndarray, center: np.ndarray) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        radius = float(np.sqrt(squared_distances(columns, center).max()))
    if not 0 < radius < np.inf:
        raise P2VError("has points that are all identical, or coordinates too extreme to measure")
    return radius


def _strays(columns: np.ndarray) -> np.ndarray:
    """The few scattered points beyond a wide empty shell. A pole leaves no such gap, and a cluster is a part."""
    count = columns.shape[1]
    if count < MIN_POINTS:
        return np.zeros(count, bool)
    with np.errstate(over="ignore"):
        distances = squared_distances(columns, np.partition(columns, count // 2)[:, count // 2])
        inner = count - 1 - max(3, int(STRAY_SHARE * count))
        outer = np.sort(np.partition(distances, inner)[inner:])
        gaps = np.flatnonzero(outer[1:] > STRAY_GAP**2 * outer[:-1])
        if not len(gaps):
            return np.zeros(count, bool)
        body = outer[gaps[0]]  # its squared radius
        stray = distances > body
        far = columns[:, stray]
        probes = far[:, even_order(far.shape[1], 500)]
        clustered = np.zeros(far.shape[1], bool)
        for probe in probes.T:
            if (squared_distances(probes, probe) < body / 4).sum() >= CLUSTER_POINTS:
                clustered |= squared_distances(far, probe) < body
    stray[stray] = ~clustered
    return stray
