"""Machined parts: stock with holes, slots, pockets and ribs."""

import math

import numpy as np

from p2v.data.generated.sketch import ROUND, Sketch, turn


def block(s: Sketch) -> None:
    stock = np.array([s.between(0.5, 1) for _ in range(3)])
    stock[1] *= s.one_of(1, 1, 0.5, 0.15)
    s.prism("body", (0, 0, 0), stock)
    for _ in range(s.count(1, 6)):
        axis, sides = s.count(0, 2), s.one_of(3, 4, 4, 4, 6, ROUND, ROUND)
        # Across its axis, a cut lies within a face, or over an edge as a slot or step.
        center = stock * [s.one_of(-0.5, 0.5, *[s.between(-0.3, 0.3)] * 3) for _ in range(3)]
        size = stock * [s.between(0.15, 0.5) for _ in range(3)] * np.where(np.abs(center) == stock / 2, 1.5, 1)
        size = np.full(3, size.mean() * (0.6 if sides == 3 else 1)) if sides != 4 else size
        depth = s.one_of(1.1, s.between(0.2, 0.8))
        center[axis], size[axis] = s.one_of(-1, 1) * stock[axis] * (1.05 - depth) / 2, stock[axis] * depth
        s.cut(center, size, sides, axis, turn(axis, s.one_of(0, 0, 0, math.pi / 4, s.between(0, math.tau))))


def flange(s: Sketch) -> None:
    """Steps on one axis: also shafts, bolts, nuts, washers and gears."""
    level, steps = 0.0, [(1.0, s.scale(0.05, 0.8))]
    steps += [(s.between(0.3, 0.8), s.scale(0.1, 3)) for _ in range(s.count(0, 2))]
    for number, (width, length) in enumerate(steps):
        sides = ROUND if number else s.one_of(4, 6, ROUND, ROUND, ROUND)
        s.prism("body", (0, level + length / 2, 0), (width, length + 0.01, width), sides)
        level += length
    bore, thick = min(width for width, _ in steps) * s.between(0.25, 0.8), steps[0][1]
    depth = s.one_of(level + 0.1, level + 0.1, thick / 2)
    s.cut((0, depth / 2 - 0.05, 0), (bore, depth + 0.01, bore), s.one_of(6, ROUND, ROUND, ROUND))
    count, radius, sides = s.one_of((0, 0, 4), (0, 0, 4), (s.count(2, 8), 0.4, ROUND), (s.count(8, 16), 0.5, 4))
    hole = s.between(0.06, 0.13)
    for angle in np.linspace(0, math.tau, count, endpoint=False):
        spoke = turn(1, angle)
        s.cut(spoke[:, 0] * radius + (0, thick / 2, 0), (hole, thick + 0.1, hole), sides, tilt=spoke)


def bracket(s: Sketch) -> None:
    """An angle, channel or beam, with ribs and rows of holes."""
    length, height, thick = s.scale(0.4, 4), s.between(0.3, 1.3), s.scale(0.03, 0.16)
    s.prism("body", (0, 0, 0), (1, thick, length))
    walls: list[float] = s.one_of([-0.5], [-0.5], [-0.5, 0.5], [0])
    for x in walls:
        s.prism("back", (x, height / 2, 0), (thick, height, 0.999 * length))
    if s.maybe(0.25):
        s.prism("top", (0, height, 0), (1, thick, length))
    for z in np.linspace(-0.4, 0.4, s.one_of(0, 0, 2, 3)) * length:
        s.prism("arm", (walls[0] + 0.2, 0.2, z), (0.4, 0.4, thick))
    hole, slot, holes = s.between(0.1, 0.3), s.one_of(1, 1, 2), s.count(1, 4)
    for z in (np.arange(holes) + 0.5) / holes * length - length / 2:
        s.cut((0.2, 0, z), (hole * slot, 2 * thick, hole), ROUND)
        s.cut((walls[0], 0.65 * height, z), (2 * thick, hole, hole), ROUND, 0)
