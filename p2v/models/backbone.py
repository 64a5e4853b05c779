"""The network that every task shares: points -> patches -> tokens -> Transformer."""

import torch
from torch import Tensor, nn

from p2v import settings
from p2v.errors import P2VError
from p2v.geometry.grouping import patches_around
from p2v.geometry.points import take
from p2v.geometry.sampling import farthest_points, outermost, random_start
from p2v.models.tokenizer import Tokenizer
from p2v.models.transformer import Transformer, normalized


class Waves(nn.Module):
    """Coordinates, followed by their sines and cosines over some octaves. The paper has none."""

    def __init__(self, octaves: int) -> None:
        super().__init__()
        self.octaves = octaves

    def forward(self, xyz: Tensor) -> Tensor:
        angles = torch.cat([xyz * (torch.pi / 2 * 2**octave) for octave in range(self.octaves)], -1)
        return torch.cat([xyz, angles.sin(), angles.cos()], -1)


def position_network(dim: int, octaves: int = 0) -> nn.Sequential:
    layers = [nn.Linear(3 + 6 * octaves, 128), nn.GELU(), nn.Linear(128, dim)]
    return nn.Sequential(Waves(octaves), *layers) if octaves else nn.Sequential(*layers)


def max_and_mean(tokens: Tensor) -> Tensor:
    """(B, T, C) -> (B, 2C): a description of the whole shape."""
    return torch.cat([tokens.amax(1), tokens.mean(1)], 1)


class Backbone(nn.Module):
    """Maps clouds (B, N, 3), y-up and within the unit sphere, to one token per patch (B, T, C).

    With `values`, so many more numbers follow each point's coordinates.
    """

    def __init__(self, model: settings.Model, values: int = 0) -> None:
        super().__init__()
        self.dim, self.patches, self.patch_size = model.dim, model.patches, model.patch_size
        self.channels, self.mean_of_blocks = 3 + values, model.mean_of_blocks
        self.tokenizer = Tokenizer(model.dim, model.tokenizer_width, values)
        self.position = position_network(model.dim, model.octaves)
        self.encoder = Transformer(model.dim, model.depth, model.heads, model.drop_path, model.attention_dropout)

    def forward(self, points: Tensor, centers: Tensor | None = None) -> Tensor:
        embeddings, positions = self.embed(points, self.centers(points) if centers is None else centers)
        if self.mean_of_blocks:
            return self.encoder.norm(sum(map(normalized, self.encoder.states(embeddings, positions))))
        return self.encoder(embeddings, positions)

    def centers(self, points: Tensor, start: Tensor | None = None) -> Tensor:
        """(B, T, 3). Sampling starts at random in training, and at the outermost point otherwise."""
        _check_shape(points, max(self.patches, self.patch_size), self.channels)
        points = points[..., :3]
        if start is None:
            start = random_start(points) if self.training else outermost(points)
        return take(points, farthest_points(points, self.patches, start))

    def embed(self, points: Tensor, centers: Tensor, visible: int | None = None) -> tuple[Tensor, Tensor]:
        """Patch embeddings and position embeddings, both (B, T, C)."""
        _check_shape(points, self.patch_size, self.channels)
        dtype = next(self.parameters()).dtype
        patches = patches_around(centers, points, self.patch_size)  # (B, T, K, 3)
        return self.tokenize(patches.to(dtype), visible), self.position(centers.to(dtype))

    def tokenize(self, patches: Tensor, visible: int | None = None) -> Tensor:
        """Patches after the first `visible` are masked: their tokens pass no gradient back."""
        tokens = self.tokenizer(patches)
        if visible is None:
            return tokens
        return torch.cat([tokens[:, :visible], tokens[:, visible:].detach()], 1)


def _check_shape(points: Tensor, least: int, channels: int) -> None:
    if points.ndim == 3 and points.shape[2] == channels and points.shape[1] >= least:
        return
    remedy = ""
    if points.ndim == 3 and points.shape[1] == channels:
        remedy = " Put the coordinates last with points.transpose(1, 2)."
    elif points.ndim == 2:
        remedy = " For one cloud, pass points[None]."
    raise P2VError(
        f"The backbone takes (B, N, {channels}) with N of {least} or more, not {tuple(points.shape)}.{remedy}"
    )
