"""Laying one body over another, however it was turned, mirrored or scaled, and however symmetric it is."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from p2v.geometry.bodies import Body, Probes

DISTINCT = 0.05  # of the whole variance: principal axes that differ by less cannot be relied on
HARMONICS = np.arange(1, 25)
ANGLES = np.linspace(0, 2 * np.pi, 1440, endpoint=False)
PEAKS = 12  # angles to try about each axis
REACH = 0.04  # within which a rough fit must bring the surfaces


class Fit(NamedTuple):
    """Maps one body's points into another's coordinates."""

    matrix: np.ndarray  # a turn, or a reflection, times a scale
    shift: np.ndarray

    @property
    def scale(self) -> float:
        return float(np.linalg.norm(self.matrix[0]))

    @property
    def mirrors(self) -> bool:
        return bool(np.linalg.det(self.matrix) < 0)

    def inverse(self) -> "Fit":
        return Fit(back := np.linalg.inv(self.matrix), -back @ self.shift)

    def scaled_to(self, scale: float, center: np.ndarray) -> "Fit":
        return Fit(matrix := self.matrix * scale / self.scale, self.shift + (self.matrix - matrix) @ center)


def rough_fits(ours: Body, theirs: Body) -> list[Fit]:
    """The likeliest first. An axis of one is laid on each that could be it in the other, which leaves one angle."""
    scale = np.sqrt(np.trace(theirs.covariance) / np.trace(ours.covariance))
    our_spots, their_spots, turns = _spots(ours), _spots(theirs), []
    for our_axis, their_axes in _axes(ours, theirs):
        frame = _frame(our_axis)
        spectrum = _spectrum(*our_spots, frame)
        for their_frame in map(_frame, their_axes):
            other = _spectrum(*their_spots, their_frame)
            for hand, seen in ((1, spectrum), (-1, spectrum.conj())):
                for cos, sin in _best_angles(seen, other):
                    turns.append(their_frame.T @ [[cos, -sin * hand, 0], [sin, cos * hand, 0], [0, 0, 1]] @ frame)
    fits = [Fit(scale * turn, theirs.center - scale * turn @ ours.center) for turn in turns]
    probes = joined(ours.sample(40), ours.details.at(slice(60)))
    reach = REACH + theirs.gap
    steps, faces = theirs.closest(joined(*(probes.moved(*fit) for fit in fits)), reach)
    misses = np.where(faces < 0, reach, np.linalg.norm(steps, axis=1)).reshape(len(fits), -1).mean(1)
    return [fits[row] for row in np.argsort(misses, kind="stable")]


def refined(fit: Fit, ours: Body, theirs: Body) -> Fit:
    """A few steps of iterative closest points, with scale."""
    probes = joined(ours.sample(300), ours.details.at(slice(200)))
    for reach in np.array([1, 0.5, 0.25]) * REACH + theirs.gap:
        moved = probes.moved(*fit)
        steps, faces = theirs.closest(moved, reach)
        points, steps = moved.points[faces >= 0], steps[faces >= 0]
        if len(theirs.faces):  # a point may slide along its face
            normals = theirs.normals[faces[faces >= 0]]
        else:
            points, steps, normals = points.repeat(3, 0), steps.repeat(3, 0), np.tile(np.eye(3), (len(points), 1))
        effects = np.column_stack([np.cross(points, normals), normals, (points * normals).sum(1)])
        change = np.linalg.solve(effects.T @ effects + 0.05 * np.eye(7), effects.T @ (steps * normals).sum(1))
        left, _, right = np.linalg.svd(np.eye(3) + np.cross(np.eye(3), change[:3]))
        step = left @ right * (1 + change[6])
        fit = Fit(step @ fit.matrix, step @ fit.shift + change[3:6])
    return fit


def joined(*probes: Probes) -> Probes:
    return Probes(*map(np.concatenate, zip(*probes)))


def _axes(ours: Body, theirs: Body) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    (variances, our_axes), (_, their_axes) = np.linalg.eigh(ours.covariance), np.linalg.eigh(theirs.covariance)
    gaps = np.diff(variances) / variances.sum()
    odd_one = 0 if gaps[0] > gaps[1] else 2
    yield our_axes[:, odd_one], [their_axes[:, odd_one], -their_axes[:, odd_one]]
    if gaps.max() < DISTINCT:  # as of a cube, whose corners serve instead
        yield _farthest_corners(ours)[0], _farthest_corners(theirs)


def _farthest_corners(body: Body) -> list[np.ndarray]:
    offsets = body.points - body.center
    radii = np.linalg.norm(offsets, axis=1)
    left = radii > 0.97 * radii.max()
    corners: list[np.ndarray] = []
    while left.any() and len(corners) < 12:
        corners.append(offsets[row := (radii * left).argmax()] / radii[row])
        left &= offsets @ corners[-1] < 0.95 * radii
    return corners


def _frame(axis: np.ndarray) -> np.ndarray:
    """A turn whose last row is the axis."""
    first = np.cross(axis, np.eye(3)[np.abs(axis).argmin()])
    first /= np.linalg.norm(first)
    return np.stack([first, np.cross(axis, first), axis])


def _spots(body: Body) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Points around the center, their normals and their weights: each small face, and a sample of the large ones."""
    size, is_small = np.trace(body.covariance) ** 0.5, body.shares < 1 / 1000
    sample = body.sample(0 if is_small.all() else 3000, among=~is_small)
    small = np.flatnonzero(is_small)[:: (stride := 1 + is_small.sum() // 20_000)]
    points = np.concatenate([body.corners[small].mean(1), sample.points])
    weights = np.concatenate(
        [body.shares[small] * stride, np.full(len(sample.points), body.shares[~is_small].sum() / 3000)]
    )
    return (points - body.center) / size, np.concatenate([body.normals[small], sample.normals]), weights


def _spectrum(points: np.ndarray, normals: np.ndarray, weights: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """(measures, HARMONICS): how the surface is spread around the frame's axis."""
    (x, y, z), (across, along, _) = frame @ points.T, frame @ normals.T
    radii = np.hypot(x, y) + 1e-9
    # Only what breaks a round part's symmetry, such as a hole's wall, faces sideways by more than a facet.
    sideways = (np.square((x * along - y * across) / radii) - 0.03).clip(0) + 0.005
    measures = np.stack([radii, radii**3, radii * z, radii * z * z]) * weights * sideways
    waves = np.cumprod(np.broadcast_to(((x + 1j * y) / radii).astype(np.complex64), (len(HARMONICS), len(x))), 0)
    return measures.astype(np.float32) @ waves.T


def _best_angles(ours: np.ndarray, theirs: np.ndarray) -> list[tuple[float, float]]:
    """The cosine and sine of the turns at which two spectra agree best."""
    agreement = np.fft.irfft(np.concatenate([[0j], (ours * theirs.conj()).sum(0)]), len(ANGLES))
    peaks = np.flatnonzero((agreement >= np.roll(agreement, 1)) & (agreement >= np.roll(agreement, -1)))
    peaks = peaks[np.argsort(-agreement[peaks])[:PEAKS]]
    return [(np.cos(angle), np.sin(angle)) for angle in ANGLES[peaks[agreement[peaks] >= 0.6 * agreement.max()]]]
