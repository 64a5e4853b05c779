"""Shapes after the backbone, ready for any number of their points to be described."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from p2v.geometry.grouping import interpolate
from p2v.geometry.points import bounding_sphere
from p2v.models.backbone import Backbone


class Encoded(NamedTuple):
    tokens: Tensor
    centers: Tensor
    origin: Tensor
    radius: Tensor

    def at(self, points: Tensor) -> Tensor:
        """(B, N, C): the tokens interpolated to points in the store's coordinates."""
        return interpolate(self.tokens, self.centers, (points - self.origin) / self.radius)

    def singly(self) -> Iterator["Encoded"]:
        return (Encoded(*rows) for rows in zip(*(tensor.split(1) for tensor in self)))


def encode(backbone: Backbone, sample: Tensor, tokens: Callable[[Tensor, Tensor], Tensor] | None = None) -> Encoded:
    """For points in the store's coordinates. `tokens` stands in for the backbone's forward pass."""
    origin, radius = bounding_sphere(sample)
    points = (sample - origin) / radius
    centers = backbone.centers(points)
    return Encoded((tokens or backbone)(points, centers).float(), centers, origin, radius)
