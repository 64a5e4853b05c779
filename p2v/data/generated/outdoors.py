"""What grows, walks or is built outside: branching and organic forms, and houses."""

import math

import numpy as np

from p2v.data.generated.sketch import ROUND, Sketch, turn

_ON_EDGE = turn(1, math.pi / 4) * [[0.75], [1], [0.75]]  # a square bar, as a gabled roof


def _limb(s: Sketch, part: str, start: np.ndarray, way: np.ndarray, radius: float, bend: float) -> np.ndarray:
    """A bent, tapering tube. Returns its end."""
    end = start + way + np.array([s.between(-bend, bend) for _ in range(3)]) * np.abs(way).max()
    s.tube(part, [start, start + way / 2, end], radius, 0.6 * radius)
    return end


def tree(s: Sketch) -> None:
    height, crown, droop = s.between(1, 3.5), s.between(0.1, 0.7), s.between(0.3, 1.7)
    radius, reach, narrowing, leaves = s.scale(0.015, 0.1), s.between(0.4, 1.2), s.between(0, 0.9), s.maybe(0.6)
    top = _limb(s, "body", np.zeros(3), np.array([0, height, 0]), radius, 0.05)
    if s.maybe(0.3):  # in a pot, or on a mound
        s.lathe("base", (0, 0, 0), [-0.5, -0.5, 0.1, 0], [0, s.between(0.15, 0.4), s.between(0.3, 0.5), 0])
    for number, share in enumerate(np.linspace(0, 1, s.count(3, 14))):
        way = turn(1, 2.4 * number) @ turn(0, droop * (1 - share / 2))[:, 1] * reach * (1 - narrowing * share)
        end = _limb(s, "arm", top * (crown + (1 - crown) * share), way, radius / 2, 0.3)
        if leaves:
            s.ball("shade", end, [reach * s.between(0.1, 0.7) for _ in range(3)])
        else:
            _limb(s, "arm", end - way / 2, way[::-1] / 2 + way / 3, radius / 3, 0.4)


def creature(s: Sketch) -> None:
    """On two legs or on four."""
    stands, girth, leg = s.maybe(), s.between(0.3, 0.6), s.between(0.4, 1.1)
    spine = np.array([0, 1, 0] if stands else [0, 0.1, 1]) * s.between(0.6, 1.1)
    s.ball("body", spine / 2, girth + 0.8 * spine)
    neck = _limb(s, "top", spine, np.array([0, s.between(0.15, 0.45), 0.05]), girth / 4, 0.3)
    s.ball("top", neck, [s.between(0.2, 0.4) for _ in range(3)])
    arm = turn(2, stands * s.between(0.1, 1.6))[:, 1] * -leg
    for side in (-1, 1):
        hip = np.array([side * girth / 2.5, 0, 0])
        _limb(s, "leg", hip, np.array([0, -leg, 0]), girth / 4.5, 0.2)
        _limb(s, "arm", hip + spine, arm * (side, 1, 1), girth / 6, 0.2)


def boulder(s: Sketch) -> None:
    """Lumps on lumps: rocks, bushes and bones."""
    center = np.zeros(3)
    for _ in range(s.count(1, 7)):
        s.ball("body", center, [s.scale(0.3, 1.2) for _ in range(3)])
        center = center + [s.between(-0.45, 0.45) for _ in range(3)]


def house(s: Sketch) -> None:
    center = np.zeros(3)
    for _ in range(s.count(1, 3)):
        width, height, depth = s.between(0.6, 2), s.scale(0.1, 1.5), s.between(0.6, 2)
        s.prism("body", center + np.array([0, height / 2, 0]), (width, height, depth))
        roof = np.diag([width / 2, s.scale(0.05, 1.2), depth / 2])
        eaves = center + np.array([0, height, 0])
        if s.maybe():
            s.lathe("top", eaves, [0, 1], [1.1, s.between(0, 0.4)], roof, s.one_of(4, 4, ROUND))
        else:
            s.lathe("top", eaves, [-1, -1, 1, 1], [0, 1, 1, 0], roof @ turn(0, math.pi / 2) @ _ON_EDGE, 4)
        center = center + np.array([s.one_of(-0.5, 0.5) * width, 0, s.between(-0.5, 0.5) * depth])
