"""The networks on top of the backbone, for classes and for parts."""

import torch
from torch import Tensor, nn

from p2v import settings
from p2v.geometry.grouping import interpolate, nearest_centers
from p2v.geometry.points import take


def _hidden(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)]


def class_head(inputs: int, classes: int, head: settings.Head) -> nn.Sequential:
    return nn.Sequential(
        *_hidden(inputs, head.width),
        nn.Dropout(head.dropout),
        *_hidden(head.width, head.width),
        nn.Dropout(head.dropout),
        nn.Linear(head.width, classes),
    )


class Offsets(nn.Module):
    """Interpolation in which each token first learns where in its patch the point lies. The paper has none.

    Plain interpolation blurs, so it cannot follow a border that runs through a patch.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.token, self.offset = nn.Linear(dim, dim), nn.Linear(3, dim, bias=False)

    def forward(self, tokens: Tensor, centers: Tensor, points: Tensor, epsilon: float) -> Tensor:
        index, weights = nearest_centers(centers, points, epsilon)
        offsets = 8 * (points[:, :, None] - take(centers, index))  # (B, N, 3, 3), of about length 1
        informed = (take(self.token(tokens), index) + self.offset(offsets.to(tokens.dtype))).relu()
        return (informed * weights[..., None].to(informed.dtype)).sum(2)


class PartHead(nn.Module):
    """Part logits per point, from interpolated tokens and a description of the whole shape."""

    def __init__(self, dim: int, categories: int, parts: int, head: settings.Head, more: int = 0) -> None:
        super().__init__()
        self.epsilon = head.interpolation_epsilon
        local, described = head.width * 3 // 2, 2 * dim + more
        self.offsets = Offsets(dim) if head.offsets else None
        self.category = None
        if categories > 1:
            self.category = nn.Sequential(nn.Linear(categories, 64, bias=False), nn.BatchNorm1d(64), nn.LeakyReLU(0.2))
            described += 64
        self.propagate = nn.Linear(3 + dim, local, bias=False)
        self.local = nn.Sequential(nn.BatchNorm1d(local), nn.ReLU(inplace=True), *_hidden(local, local))
        self.combine = nn.Linear(local + described, 2 * head.width, bias=False)
        self.output = nn.Sequential(
            nn.BatchNorm1d(2 * head.width),
            nn.ReLU(inplace=True),
            nn.Dropout(head.dropout),
            *_hidden(2 * head.width, head.width),
            nn.Linear(head.width, parts),
        )

    def forward(self, tokens: Tensor, centers: Tensor, points: Tensor, one_hot: Tensor, whole: Tensor) -> Tensor:
        """(B, N, parts), from tokens at `centers`, points (B, N, 3), and each shape's category and features."""
        grid = points.shape[:2]
        nearby = (self.offsets or interpolate)(tokens, centers, points, self.epsilon)  # (B, N, C)
        local = self.local(self.propagate(torch.cat([points.to(nearby.dtype), nearby], 2).flatten(0, 1)))
        whole = self.describe(whole, one_hot).repeat_interleave(grid[1], 0)
        return self.output(self.combine(torch.cat([local, whole], 1))).unflatten(0, grid)

    def describe(self, whole: Tensor, one_hot: Tensor) -> Tensor:
        return whole if self.category is None else torch.cat([whole, self.category(one_hot)], 1)
