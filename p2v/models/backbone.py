"""The network that every task shares: points -> patches -> tokens -> Transformer."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from p2v import settings
from p2v.geometry.grouping import interpolate, patches_around
from p2v.geometry.points import bounding_sphere, take
from p2v.geometry.sampling import farthest_points, outermost, random_start
from p2v.models.tokenizer import Tokenizer
from p2v.models.transformer import Transformer

SIZES = ("dim", "depth", "heads", "tokenizer_width")  # the settings that weights are tied to


def position_network(dim: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(3, 128), nn.GELU(), nn.Linear(128, dim))


def pool(tokens: Tensor) -> Tensor:
    """(B, T, C) -> (B, 2C)."""
    return torch.cat([tokens.amax(1), tokens.mean(1)], 1)


class Encoded(NamedTuple):
    """Shapes after the backbone, ready for any number of their points to be described."""

    tokens: Tensor
    centers: Tensor
    origin: Tensor
    radius: Tensor

    def at(self, points: Tensor) -> Tensor:
        """(B, N, C): the tokens interpolated to points in the store's coordinates."""
        return interpolate(self.tokens, self.centers, (points - self.origin) / self.radius)

    def singly(self) -> Iterator["Encoded"]:
        return (Encoded(*rows) for rows in zip(*(tensor.split(1) for tensor in self)))


class Backbone(nn.Module):
    """Maps clouds (B, N, 3), y-up and within the unit sphere, to one token per patch (B, T, C)."""

    def __init__(self, model: settings.Model) -> None:
        super().__init__()
        self.dim, self.patches, self.patch_size = model.dim, model.patches, model.patch_size
        self.tokenizer = Tokenizer(model.dim, model.tokenizer_width)
        self.position = position_network(model.dim)
        self.encoder = Transformer(model.dim, model.depth, model.heads, model.drop_path, model.attention_dropout)

    def centers(self, points: Tensor, start: Tensor | None = None) -> Tensor:
        """(B, T, 3). Sampling starts at random in training, and at the outermost point otherwise."""
        if start is None:
            start = random_start(points) if self.training else outermost(points)
        return take(points, farthest_points(points, self.patches, start))

    def embed(self, points: Tensor, centers: Tensor, learning: int | None = None) -> tuple[Tensor, Tensor]:
        """Patch embeddings and position embeddings, both (B, T, C)."""
        dtype = self.encoder.norm.weight.dtype
        patches = patches_around(centers, points, self.patch_size)
        return self.tokenizer(patches.to(dtype), learning), self.position(centers.to(dtype))

    def forward(self, points: Tensor, centers: Tensor | None = None) -> Tensor:
        return self.encoder(*self.embed(points, self.centers(points) if centers is None else centers))

    def encode(self, sample: Tensor, tokens: Callable[[Tensor, Tensor], Tensor] | None = None) -> Encoded:
        """For points in the store's coordinates. `tokens` stands in for `forward`."""
        origin, radius = bounding_sphere(sample)
        points = (sample - origin) / radius
        centers = self.centers(points)
        return Encoded((tokens or self)(points, centers).float(), centers, origin, radius)
