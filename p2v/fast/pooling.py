"""A linear layer followed by the maximum over a patch's points."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from p2v.fast import fused
from p2v.fast.linear import linear
from p2v.hardware import on_cpu, widened


def pooled_linear(x: Tensor, weight: Tensor) -> Tensor:
    """(P, K, inputs) -> (P, outputs)."""
    if fused.fits_patches(x):
        return fused.run(fused.pooled, x, weight)
    if not torch.is_grad_enabled() or not (x.requires_grad or weight.requires_grad):
        return linear(x, weight).amax(1)
    return _SparseBackward.apply(x, weight) if on_cpu(x) else fused.pooled(x, weight)


class _SparseBackward(torch.autograd.Function):
    """Only one point in K wins a channel, so both gradients are weighted sums of few rows.

    `embedding_bag` computes such sums with 1/K of the arithmetic of the two matrix products.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        # As a channels-last image, pooling finds the winners with SIMD; max(dim) does not.
        image = linear(x, weight)[:, None].permute(0, 3, 1, 2)  # (P, outputs, 1, K)
        pooled, winners = F.max_pool2d(image, (1, x.shape[1]), return_indices=True)
        ctx.save_for_backward(x, weight, winners.flatten(1).to(torch.uint8))
        return pooled.flatten(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, winners = ctx.saved_tensors
        patches, points, _ = x.shape
        gradient = widened(gradient)
        rows = winners + torch.arange(patches, dtype=torch.int32)[:, None] * points  # (P, outputs)
        for_weight = F.embedding_bag(rows.T, widened(x).flatten(0, 1), per_sample_weights=gradient.T, mode="sum")
        channels = torch.from_numpy(np.argsort(winners.numpy(), kind="stable"))  # grouped by winning point
        wins = torch.bincount(rows.flatten(), minlength=patches * points)
        for_x = F.embedding_bag(
            channels.flatten(),
            weight.detach(),
            offsets=wins.cumsum(0) - wins,
            per_sample_weights=gradient.gather(1, channels).flatten(),
            mode="sum",
        )
        return for_x.view_as(x).to(x.dtype), for_weight
