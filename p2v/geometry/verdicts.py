"""Whether two bodies are the same part: laid over each other, neither may leave the other's surface."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from p2v.geometry.bodies import Body, Probes
from p2v.geometry.fitting import Fit, joined, refined, rough_fits

VERDICTS = ("same", "mirrored", "scaled", "similar")  # the closest first
TOLERANCE = 0.002  # of the part's diameter
DIMENSIONS = 0.02  # by which no overall dimension may differ, however thin the part is
RESAMPLED = 0.28  # of a cloud's gap; on a surface sampled at random, the mean distance is 0.26
TRIES = 4  # fits of each hand that are measured in full
ROUGHNESS = 0.006  # how far off a right fit may be before it is refined


class Comparison(NamedTuple):
    verdict: str
    scale: float | None  # the other's size, over ours
    mirrored: bool = False
    fit: Fit | None = None


def compare(ours: Body, theirs: Body, tolerance: float = TOLERANCE) -> Comparison:
    if np.array_equal(ours.faces, theirs.faces) and np.array_equal(ours.points, theirs.points):
        ratio = theirs.millimetres / ours.millimetres
        verdict = "same" if abs(ratio - 1) <= 2 * tolerance else "scaled"
        return Comparison(verdict, 1.0 if verdict == "same" else ratio, fit=Fit(np.eye(3), np.zeros(3)))
    fits = rough_fits(ours, theirs) if _have_equal_proportions(ours, theirs, tolerance) else []
    turns, reflections = ([fit for fit in fits if fit.mirrors == mirrors] for mirrors in (False, True))
    if found := _first_to_hold(ours, theirs, turns, tolerance):
        return found
    if found := _first_to_hold(ours, theirs, reflections, tolerance):
        # A symmetric part is its own mirror image, so every turn must clearly fail.
        return _first_to_hold(ours, theirs, turns, 1.5 * tolerance) or found
    return Comparison("similar", theirs.size / ours.size)


def _have_equal_proportions(ours: Body, theirs: Body, tolerance: float) -> bool:
    """A quick look, which spares most pairs the fitting."""
    first, second = (np.sqrt(np.linalg.eigvalsh(b.covariance / np.trace(b.covariance)).clip(0)) for b in (ours, theirs))
    by_chance = 0 if len(ours.faces) and len(theirs.faces) else 0.04
    return bool((np.abs(first - second) <= 0.03 * first + tolerance + by_chance).all())


def _first_to_hold(ours: Body, theirs: Body, fits: list[Fit], tolerance: float) -> Comparison | None:
    """A nearly symmetric part has many good fits. The spots where one fails pick the next to try."""
    true_size = ours.millimetres / theirs.millimetres  # the scale of a fit that changes no size
    for _ in range(TRIES):
        if not fits:
            break
        fit, fits = refined(fits[0], ours, theirs), fits[1:]
        scale, unscaled = fit.scale / true_size, fit.scaled_to(true_size, ours.center)
        if abs(scale - 1) < max(DIMENSIONS, 2 * tolerance) and _holds(ours, theirs, unscaled, tolerance):
            return Comparison("mirrored" if fit.mirrors else "same", 1.0, fit.mirrors, fit)
        if spots := _misfit(ours, theirs, fit, tolerance):
            fits = [other for other in fits if spots(other).max() < 2 * tolerance + ROUGHNESS]
        elif _agree_overall(ours, theirs, fit, tolerance):
            return Comparison("scaled", scale, fit.mirrors, fit)
    return None


def _holds(ours: Body, theirs: Body, fit: Fit, tolerance: float) -> bool:
    return _agree_overall(ours, theirs, fit, tolerance) and not _misfit(ours, theirs, fit, tolerance)


def _misfit(ours: Body, theirs: Body, fit: Fit, tolerance: float) -> Callable[[Fit], np.ndarray] | None:
    """None if the surfaces coincide. Else a function that measures some of the spots that do not, under any fit."""

    def excess(is_ours: bool, probes: Probes, fit: Fit, reach: float = 2 * tolerance + ROUGHNESS) -> np.ndarray:
        return theirs.excess(probes.moved(*fit), reach) if is_ours else ours.excess(probes.moved(*fit.inverse()), reach)

    for some, body in itertools.product([slice(200), slice(200, None)], [ours, theirs]):  # most misfits show at once
        probes = joined(body.details, body.sample()).at(some)
        if len(off := np.flatnonzero(excess(body is ours, probes, fit, 2 * tolerance) > 2 * tolerance)):
            return functools.partial(excess, body is ours, probes.at(off[:8]))
    return None


def _agree_overall(ours: Body, theirs: Body, fit: Fit, tolerance: float) -> bool:
    """A cloud's gaps excuse much at each point, so on average it must be as close as another sample of it would be."""
    for one, cloud, way in ((ours, theirs, fit), (theirs, ours, fit.inverse())):
        if cloud.gap:
            steps, found = cloud.closest(one.sample(500).moved(*way), cloud.gap)
            if np.where(found < 0, cloud.gap, np.linalg.norm(steps, axis=1)).mean() > RESAMPLED * cloud.gap + tolerance:
                return False
    return _have_equal_dimensions(ours, theirs, fit, tolerance)


def _have_equal_dimensions(ours: Body, theirs: Body, fit: Fit, tolerance: float) -> bool:
    """Along the principal axes and the largest face's normal. A cloud's outermost points may fall short."""
    axes = np.vstack([np.linalg.eigh(theirs.covariance)[1].T, theirs.normals[theirs.shares.argmax()]])
    first, second = (np.ptp(points @ axes.T, axis=0) for points in (ours.points @ fit.matrix.T, theirs.points))
    allowed = max(DIMENSIONS, 2 * tolerance) * np.minimum(first, second) + max(ours.gap, theirs.gap) + 1e-5
    return bool((np.abs(first - second) <= allowed).all())
