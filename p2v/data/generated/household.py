"""Furniture, tableware and vehicles, standing on y. Several share their parts, so they are hard to tell apart."""

import math

import numpy as np

from p2v.data.generated.sketch import ALONG, ROUND, Sketch, turn


def _legs(s: Sketch, width: float, depth: float, height: float) -> None:
    thick, inset = s.scale(0.03, 0.13), s.between(0.36, 0.48)
    style = s.one_of("four", "four", "four", "splayed", "panels", "column", "star", "drawers")
    corners = [(x * inset * width, z * inset * depth) for x in (-1, 1) for z in (-1, 1)]
    if style == "column":
        s.lathe("leg", (0, 0, 0), [0, 0, 0.05, height], [0, inset * min(width, depth), thick, thick])
    elif style == "star":
        s.prism("leg", (0, height / 2, 0), (thick, height, thick), ROUND)
        for angle in np.linspace(0, math.tau, s.count(3, 5), endpoint=False):
            s.tube("leg", [(0, 0.1, 0), turn(1, angle)[0] * depth / 2], 0.03, 0.03)
    elif style in ("panels", "drawers"):
        for side, wide in zip((-1, 1), (width / 3 if style == "drawers" else thick, s.one_of(thick, thick, width / 4))):
            s.prism("leg", (side * (width - wide) / 2, height / 2, 0), (wide, height, depth))
    else:
        spread, sides, rung = s.between(1.1, 1.4), s.one_of(4, ROUND), s.maybe(0.35) * s.between(0.15, 0.5) * height
        for x, z in corners:
            if style == "splayed":
                s.tube("leg", [(x * spread, 0, z * spread), (0.8 * x, height, 0.8 * z)], thick / 3, thick / 2)
            else:
                s.prism("leg", (x, height / 2, z), (thick, height, thick), sides)
            if rung:
                s.prism("leg", (x, rung, 0) if x * z > 0 else (0, rung, z), _bar(x * z > 0, x, z, thick / 2))


def _bar(along_z: bool, x: float, z: float, thick: float) -> tuple[float, float, float]:
    return (thick, thick, 2 * abs(z)) if along_z else (2 * abs(x), thick, thick)


def _seat(s: Sketch, width: float, depth: float, height: float, thick: float, back: float, arms: bool) -> None:
    s.prism("top", (0, height + thick / 2, 0), (width, thick, depth))
    _legs(s, width, depth, height)
    lean, slats, padding = turn(0, -s.between(0, 0.3)), s.one_of(0, 0, 0, 3, 5), min(thick, 0.25)
    hinge = np.array([0, height + thick, (padding - depth) / 2])
    rail = back * (s.between(0.1, 0.4) if slats and thick < 0.2 else 1)
    s.prism("back", hinge + lean[:, 1] * (back - rail / 2), (width, rail, padding), tilt=lean)
    for x in (np.linspace(-0.46, 0.46, slats) * width).tolist() if rail < back else ():
        s.prism("back", hinge + lean[:, 1] * back / 2 + (x, 0, 0), (0.07, back, padding), tilt=lean)
    rest, is_closed = s.between(0.2, 0.4), thick > 0.2 or s.maybe(0.3)
    for x in (-width / 2, width / 2) if arms else ():
        level = height + thick + rest
        if is_closed:
            s.prism("arm", (x, (height + level) / 2, 0), (padding, level - height, depth))
        else:
            s.tube("arm", [(x, level, -depth / 2), (x, level, 0.3 * depth), (x, height, 0.4 * depth)], 0.04, 0.04)


def chair(s: Sketch) -> None:
    thick = s.scale(0.04, 0.3)
    _seat(s, s.between(0.8, 1.3), s.between(0.8, 1.1), s.between(0.5, 1.1), thick, s.between(0.5, 1.3), s.maybe())


def bench(s: Sketch) -> None:
    thick = s.between(0.05, 0.15)
    _seat(s, s.between(1.4, 3.5), s.between(0.6, 1), s.between(0.5, 0.9), thick, s.between(0.3, 0.9), s.maybe())


def sofa(s: Sketch) -> None:
    width, depth, thick = s.between(1.2, 3), s.scale(0.8, 2.6) if s.maybe(0.3) else 1, s.between(0.21, 0.45)
    _seat(s, width, depth, s.between(0.03, 0.3), thick, s.between(0.3, 0.8), s.maybe(0.7))
    cushions = s.count(0, 3)
    for x in (np.arange(cushions) - (cushions - 1) / 2) * width / max(cushions, 1):
        s.ball("back", (x, thick + 0.4, 0.3 - depth / 2), (width / cushions, 0.4, 0.3))


def table(s: Sketch) -> None:
    depth, height, thick = s.between(0.7, 1.3), s.scale(0.4, 1.5), s.scale(0.03, 0.2)
    width, sides = s.one_of((depth * s.between(1, 2.6), 4), (depth * s.between(1, 2), 4), (depth, ROUND))
    s.prism("top", (0, height, 0), (width, thick, depth), sides)
    _legs(s, width * (1 if sides == 4 else 0.75), depth * (1 if sides == 4 else 0.75), height)
    if s.maybe(0.2):
        s.prism("top", (0, height * s.between(0.2, 0.7), 0), (0.85 * width, 0.03, 0.85 * depth), sides)


def shelf(s: Sketch) -> None:
    """Open, or closed as a cabinet."""
    width, depth, height = s.scale(0.5, 2.4), s.between(0.25, 0.9), s.scale(0.6, 2.4)
    levels, floor = s.count(2, 6), s.scale(0.02, 0.3)
    for level in np.linspace(floor, height, levels):
        s.prism("top", (0, level, 0), (width, 0.03, depth))
    for x in np.linspace(-width / 2, width / 2, s.one_of(2, 2, 3, 4)):
        s.prism("leg", (x, height / 2, 0), (0.04, height, depth))
    for z in s.one_of([], [-1], [-1], [-1, 1]):
        s.prism("back", (0, (height + floor) / 2, z * depth / 2), (width, height - floor, 0.03))
        for level in np.linspace(floor, height, 2 * levels - 1)[1::2] if z > 0 else ():
            s.prism("handle", (0, level, depth / 2 + 0.04), (width / 4, 0.04, 0.06))


def lamp(s: Sketch) -> None:
    height, shade, reach = s.scale(0.5, 2.5), s.between(0.2, 0.6), s.maybe(0.3) * s.between(0.3, 0.9)
    s.lathe("base", (0, 0, 0), [0, 0, s.scale(0.03, 0.4), 0.45], [0, s.between(0.15, 0.4), s.scale(0.03, 0.25), 0.02])
    s.tube("base", [(0, 0, 0), (0, 0.7 * height, 0), (reach / 2, height, 0), (reach, height, 0)], 0.025, 0.025)
    radii = [shade, shade * s.between(0.7, 1), shade * s.between(0.1, 0.9)]
    heights = np.array([-0.2, 0.4, 1]) * s.between(0.2, 0.6)
    s.lathe("shade", (reach, height, 0), heights, radii, sides=s.one_of(4, ROUND, ROUND))


def _vessel(s: Sketch, shares: list[float], radii: list[float], height: float, handles: int) -> None:
    """A profile through these radii at these shares of the height."""
    along = np.linspace(0, 1, 13)
    profile = np.convolve(np.pad(np.interp(along, shares, radii), 1, "edge"), [0.25, 0.5, 0.25], "valid")
    heights, outline = [0, *along * height], [0, *profile]
    if s.maybe():  # a wall with an inside
        heights += [0.04 + 0.96 * level for level in heights[::-1]]
        outline += [0.9 * radius for radius in outline[::-1]]
    s.lathe("body", (0, 0, 0), heights, outline)
    arc, reach = np.linspace(-1.7, 1.7, 7), height * s.between(0.15, 0.33)
    for side in (1, -1)[:handles]:
        path = np.stack([side * (profile[6] + reach * np.cos(arc)), height / 2 + reach * np.sin(arc), 0 * arc], 1)
        s.tube("handle", path, 0.04, 0.04)


def mug(s: Sketch) -> None:
    """Or, when low and wide, a bowl."""
    radius = s.between(0.3, 0.65)
    radii = [radius * s.between(0.4, 1), radius * s.between(0.8, 1), radius]
    _vessel(s, [0, 0.4, 1], radii, s.between(0.3, 1.3), s.one_of(0, 1, 1, 1))


def vase(s: Sketch) -> None:
    radii = [s.between(0.1, 0.35), s.between(0.25, 0.6), s.between(0.08, 0.45), s.between(0.15, 0.5)]
    _vessel(s, [0, s.between(0.2, 0.6), 0.82, 1], radii, s.between(0.7, 1.7), s.one_of(0, 0, 0, 1, 2))


def bottle(s: Sketch) -> None:
    radius, neck, shoulder = s.between(0.18, 0.45), s.between(0.06, 0.18), s.between(0.4, 0.8)
    _vessel(s, [0, shoulder, shoulder + 0.15, 1], [radius, radius, neck, neck], s.between(0.9, 1.8), s.maybe(0.15))


def airplane(s: Sketch) -> None:
    radius, span, sweep, at = s.between(0.07, 0.2), s.between(0.5, 1.3), s.between(0, 0.7), s.between(-0.3, 0.3)
    s.lathe("body", (0, 0, 0), [-1, -0.4, 0.6, 0.85, 1], [0.02, radius, radius, 0.7 * radius, 0], ALONG[2])
    chord, taper, engines = s.between(0.12, 0.35), s.between(0.2, 0.9), s.maybe()
    for side in (-1, 1):
        for part, z, size in (("wing", at, 1), ("tail", -0.85, 0.35)):
            swept = size * np.array([[0, side * span, 0], [0.015, 0.05, 0], [0, -sweep * span, chord]])
            s.lathe(part, (0, 0, z), [0, 1], [1, taper], swept, 4)
        if engines:
            s.prism("wing", (side * span / 3, -0.08, at + 0.1), (0.12, 0.12, 0.3), ROUND, 2)
    fin = np.array([[0.01, 0, 0], [0, s.between(0.2, 0.5), 0], [0, -0.15, 0.13]])
    s.lathe("tail", (0, 0, -0.8), [0, 1], [1, taper], fin, 4)


def wagon(s: Sketch) -> None:
    length, height, wheel = s.between(1.8, 3.2), s.between(0.25, 0.7), s.between(0.3, 0.5)
    s.lathe("body", (0, wheel / 3, 0), [0, 0, 0.7, 1, 1], [0, 1, 1, 0.9, 0], np.diag([0.5, height, length / 2]), 4)
    cabin = np.diag([0.47, s.between(0.15, 0.5), length * s.between(0.15, 0.45)])
    s.lathe("top", (0, wheel / 3 + height, s.between(-0.3, 0.2)), [0, 1, 1], [1, s.between(0.6, 0.95), 0], cabin, 4)
    for z in np.linspace(-0.32, 0.32, s.one_of(2, 2, 3)) * length:
        for x in (-0.45, 0.45):
            s.prism("leg", (x, wheel / 2, z), (0.15, wheel, wheel), ROUND, 0)


def assembly(s: Sketch) -> None:
    """Plates, rods, blocks and turned pieces, each set against an earlier one, and often mirrored."""
    placed: list[tuple[np.ndarray, np.ndarray]] = []
    mirrors = s.one_of([(1, 1, 1)], *[[(1, 1, 1), (-1, 1, 1)]] * 2, [(x, 1, z) for x in (-1, 1) for z in (-1, 1)])
    for number in range(s.count(1, 7)):
        size, center = np.array([s.scale(0.3, 1.6) for _ in range(3)]) * (0.7 if number else 1), np.zeros(3)
        size[s.one_of([], [], [0], [1], [1], [2], [0, 1], [0, 2], [0, 2], [1, 2])] = s.scale(0.02, 0.15)
        if placed:
            other, extent = s.one_of(*placed)
            center = other + np.array([s.one_of(-1, 0, 0, 1) for _ in range(3)]) * (extent - size) / 2
            axis = s.one_of(0, 1, 1, 2)
            center[axis] = other[axis] + s.one_of(-1, 1) * (extent[axis] + size[axis]) / 2
        placed.append((center, size))
        kind, axis = s.one_of(*["box"] * 5, "round", "turned", "ball", "tub", "steps"), s.one_of(0, 1, 1, 1, 2)
        tilt, radii = turn(0, s.maybe(0.15) * s.between(-0.8, 0.8)), [s.between(0.15, 1) for _ in range(4)]
        steps, sides = s.count(3, 10), s.one_of(4, ROUND, ROUND)
        for place in {tuple(center * mirror + 0.0) for mirror in mirrors}:
            if kind == "ball":
                s.ball("body", place, size)
            elif kind == "turned":
                s.lathe("body", place, [-1, -1, -0.3, 0.3, 1, 1], [0, *radii, 0], size[:, None] / 2 * ALONG[axis])
            elif kind == "tub":
                s.lathe("body", place, [-1, -1, 1, 1, -0.7, -0.7], [0, 0.9, 1, 0.85, 0.6, 0], np.diag(size) / 2, sides)
            elif kind == "steps":
                for share in np.linspace(-0.5, 0.5, steps):
                    rise = share * size * (0, 1, axis == 1)
                    s.prism("top", place + rise, size * (1, 0.4 / steps, 1 / steps))
            else:
                s.prism("body", place, size, 4 if kind == "box" else ROUND, axis, tilt)
