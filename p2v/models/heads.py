"""The networks on top of the backbone, for classes and for parts."""

import torch
from torch import Tensor, nn

from p2v import settings
from p2v.geometry.grouping import interpolate
from p2v.models.backbone import pool
from p2v.models.batchnorm import BatchNorm
from p2v.models.linear import Linear, linear


def _hidden(inputs: int, outputs: int) -> list[nn.Module]:
    return [Linear(inputs, outputs, bias=False), BatchNorm(outputs), nn.ReLU(inplace=True)]


def class_head(dim: int, classes: int, head: settings.Head) -> nn.Sequential:
    return nn.Sequential(
        *_hidden(2 * dim, head.width),
        nn.Dropout(head.dropout),
        *_hidden(head.width, head.width),
        nn.Dropout(head.dropout),
        Linear(head.width, classes),
    )


class PartHead(nn.Module):
    """Part logits per point, from interpolated tokens and a description of the whole shape."""

    def __init__(self, dim: int, categories: int, parts: int, head: settings.Head) -> None:
        super().__init__()
        local, described = head.width * 3 // 2, 2 * dim
        self.category = None
        if categories > 1:
            self.category = nn.Sequential(Linear(categories, 64, bias=False), BatchNorm(64), nn.LeakyReLU(0.2))
            described += 64
        self.propagate = Linear(3 + dim, local, bias=False)
        self.local = nn.Sequential(BatchNorm(local), nn.ReLU(inplace=True), *_hidden(local, local))
        self.combine = Linear(local + described, 2 * head.width, bias=False)
        self.output = nn.Sequential(
            BatchNorm(2 * head.width),
            nn.ReLU(inplace=True),
            nn.Dropout(head.dropout),
            *_hidden(2 * head.width, head.width),
            Linear(head.width, parts),
        )

    def forward(self, tokens: Tensor, centers: Tensor, points: Tensor, one_hot: Tensor) -> Tensor:
        whole = pool(tokens)
        if self.category is not None:
            whole = torch.cat([whole, self.category(one_hot)], 1)
        # Interpolation is linear, so the first layer runs on T tokens and not on N points.
        on_xyz, on_tokens = self.propagate.weight.split([3, tokens.shape[2]], 1)
        local = interpolate(linear(tokens, on_tokens), centers, points).flatten(0, 1)
        local = self.local(torch.addmm(local, points.flatten(0, 1).to(on_xyz.dtype), on_xyz.T))
        # The description is the same for all points, so its half of the next layer runs once.
        on_local, on_whole = self.combine.weight.split([local.shape[1], whole.shape[1]], 1)
        combined = linear(local, on_local).unflatten(0, points.shape[:2]) + linear(whole, on_whole)[:, None]
        return self.output(combined.flatten(0, 1)).unflatten(0, points.shape[:2])
