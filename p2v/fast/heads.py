"""The part head, with its widest layers moved off the points."""

import torch
from torch import Tensor

from p2v.fast.linear import linear
from p2v.geometry.grouping import interpolate
from p2v.models.heads import PartHead


class FastPartHead(PartHead):
    def forward(self, tokens: Tensor, centers: Tensor, points: Tensor, one_hot: Tensor, whole: Tensor) -> Tensor:
        on_xyz, on_tokens = self.propagate.weight.split([3, tokens.shape[2]], 1)
        if self.offsets:
            local = linear(self.offsets(tokens, centers, points, self.epsilon), on_tokens).flatten(0, 1)
        else:  # interpolation is linear, so the first layer runs on T tokens and not on N points
            local = interpolate(linear(tokens, on_tokens), centers, points, self.epsilon).flatten(0, 1)
        local = self.local(torch.addmm(local, points.flatten(0, 1).to(on_xyz.dtype), on_xyz.T))
        # The description is the same for all points, so its half of the next layer runs once.
        whole = self.describe(whole, one_hot)
        on_local, on_whole = self.combine.weight.split([local.shape[1], whole.shape[1]], 1)
        combined = linear(local, on_local).unflatten(0, points.shape[:2]) + linear(whole, on_whole)[:, None]
        return self.output(combined.flatten(0, 1)).unflatten(0, points.shape[:2])
