"""The mini-PointNet that turns each patch into a token."""

import torch
from torch import Tensor, nn


class Tokenizer(nn.Module):
    def __init__(self, dim: int, width: int, values: int = 0) -> None:
        super().__init__()
        self.lift = nn.Linear(3 + values, width, bias=False)
        self.norm1 = nn.BatchNorm1d(width)
        self.relu1 = nn.ReLU()
        self.widen = nn.Linear(width, 2 * width)
        self.mix = nn.Linear(4 * width, 4 * width, bias=False)
        self.norm2 = nn.BatchNorm1d(4 * width)
        self.relu2 = nn.ReLU()
        self.project = nn.Linear(4 * width, dim)

    def forward(self, patches: Tensor) -> Tensor:
        """(B, T, K, 3) -> (B, T, C). Further values, such as a colour, may follow the three coordinates."""
        grid = patches.shape[:3]
        # The layers see a row per point, so BatchNorm's statistics span all points of all patches.
        local = self.widen(self.relu1(self.norm1(self.lift(patches.flatten(0, 2))))).unflatten(0, grid)
        pooled = local.max(2, keepdim=True).values.expand_as(local)
        both = torch.cat([pooled, local], 3).flatten(0, 2)
        return self.project(self.relu2(self.norm2(self.mix(both)))).unflatten(0, grid).max(2).values
