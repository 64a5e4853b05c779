"""A query beside its matches, all in one pose, coloured where a similar part deviates."""

import functools
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from p2v.data.files.options import METRES
from p2v.geometry.bodies import Body, Probes
from p2v.geometry.fitting import Fit, refined, rough_fits
from p2v.inference.searching import Match
from p2v.plots.canvas import figure
from p2v.plots.shading import FRONT, STEEL, shaded
from p2v.tables import printable

PIXELS, COLUMNS = 330, 6
DEVIATIONS = np.array([0.002, 0.01, 0.04])  # of the diameter, at each colour of the ramp
RAMP = np.array([STEEL, (1, 0.78, 0.3), (0.92, 0.3, 0.2)])
INKS = {"same": "#1a7f37", "mirrored": "#8250df", "scaled": "#0969da", "similar": "#57606a"}

Found = tuple[str, Body, list[tuple[Match, Body]]]  # a query's name and body, and its matches with theirs


def matches(searches: list[Found], unit: str) -> Any:
    columns = min(1 + max(len(found) for _, _, found in searches), COLUMNS)
    lines = [1 + max(len(found) - 1, 0) // (COLUMNS - 1) for _, _, found in searches]
    drawn = figure(2.6 * max(columns, 2), 3.3 * sum(lines) + 0.3)
    grid = drawn.add_gridspec(sum(lines), columns)
    for (name, query, found), line in zip(searches, np.cumsum([0, *lines])):
        axes = _axes_of(query)
        _panel(drawn.add_subplot(grid[line, 0]), name, query, axes, unit).set_title("query", fontweight="bold")
        for number, (match, body) in enumerate(found):
            fit = match.comparison.fit or _closest_turn(query, body)
            their_axes = axes @ fit.matrix.T / fit.scale * [[-1 if fit.mirrors else 1], [1], [1]]
            paint = None if match.comparison.fit else functools.partial(_deviations, query, body, fit.inverse())
            place = grid[line + number // (COLUMNS - 1), 1 + number % (COLUMNS - 1)]
            panel = _panel(drawn.add_subplot(place), match.file, body, their_axes, unit, paint)
            title = match.verdict.replace(" (", "\n(")
            panel.set_title(title, fontweight="bold", fontsize=11, color=INKS[match.comparison.verdict])
    if any(not match.comparison.fit for _, _, found in searches for match, _ in found):
        shares = f"{DEVIATIONS[1]:.0%} to {DEVIATIONS[2]:.0%}"
        legend = f"Yellow to red: off the query's surface by {shares} of its size, once scaled to fit"
        drawn.supxlabel(legend, fontsize=9, color=INKS["similar"])
    return drawn


def _panel(panel: Any, name: str, body: Body, axes: np.ndarray, unit: str, paint: Any = None) -> Any:
    placed = body.points @ axes.T
    middle = (placed.min(0) + placed.max(0)) / 2
    radius = np.linalg.norm(placed - middle, axis=1).max()
    to_view = Fit(FRONT @ axes / radius, -FRONT @ middle / radius)
    back = to_view.inverse()
    faces = body.faces if len(body.faces) else None
    colors = paint and (lambda seen, owners: paint(seen @ back.matrix.T + back.shift, owners))
    panel.imshow(shaded(body.points @ to_view.matrix.T + to_view.shift, faces, PIXELS, colors))
    lengths = sorted(
        np.ptp(body.points @ _axes_of(body).T, axis=0) * body.millimetres / (1000 * METRES[unit]), reverse=True
    )
    size = " × ".join(np.format_float_positional(length, 3, fractional=False, trim="-") for length in lengths)
    caption = [*textwrap.wrap(printable(Path(name).name), 32, max_lines=3), f"{size} {unit}"]
    panel.text(0.5, 0, "\n".join(caption), transform=panel.transAxes, ha="center", va="top", fontsize=9)
    panel.axis("off")
    return panel


def _axes_of(body: Body) -> np.ndarray:
    """As a draughtsman would lay it: on its largest flat side, and square to the next. Else by its principal axes."""
    smallest, middle, largest = np.linalg.eigh(body.covariance)[1].T
    normals = body.sample(500).normals
    support = (np.abs(normals @ normals.T) > 0.9999).mean(1)
    up = normals[support.argmax()] if support.max() > 0.06 else smallest
    support[np.abs(normals @ up) > 0.01] = 0
    side = (
        normals[support.argmax()]
        if support.max() > 0.04
        else np.cross(up, min(middle, largest, key=lambda axis: abs(axis @ up)))
    )
    side = side - up * (side @ up)
    side /= np.linalg.norm(side)
    up = up * np.sign(np.sum(((body.sample(500).points - body.center) @ up) ** 3) or 1)  # the heavy end below
    return np.stack([side, up, np.cross(side, up)])


def _closest_turn(query: Body, other: Body) -> Fit:
    return refined(next(fit for fit in rough_fits(query, other) if not fit.mirrors), query, other)


def _deviations(query: Body, other: Body, to_query: Fit, points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Colours for points on the other body. Neighbouring pixels share one measurement."""
    _, some, shared = np.unique((points * 110).round() @ [1, 1e3, 1e6], return_index=True, return_inverse=True)
    probes = Probes(points[some], other.normals[faces[some]], other.slack[faces[some]]).moved(*to_query)
    shares = query.excess(probes, 2 * DEVIATIONS[2])[shared] / 2
    return np.column_stack([np.interp(shares, DEVIATIONS, channel) for channel in RAMP.T])
