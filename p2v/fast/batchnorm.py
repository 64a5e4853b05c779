"""BatchNorm whose statistics span all processes. Unlike SyncBatchNorm, it runs on a CPU and can be folded."""

import torch
from torch import Tensor, nn

from p2v import distributed
from p2v.hardware import widened


def moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and variance of each column."""
    mean = distributed.mean(rows.mean(0))
    return mean, distributed.mean((rows - mean).square().mean(0))


class GlobalBatchNorm(nn.BatchNorm1d):
    running_mean: Tensor
    running_var: Tensor
    momentum: float
    num_batches_tracked: Tensor

    def forward(self, rows: Tensor) -> Tensor:
        if not self.training or distributed.size() == 1 or rows.ndim != 2:
            return super().forward(rows)
        scale, shift = self.folded(moments(widened(rows)), len(rows))
        return torch.addcmul(shift, rows, scale).to(rows.dtype)

    def folded(self, statistics: tuple[Tensor, Tensor] | None, rows: int) -> tuple[Tensor, Tensor]:
        """This layer as x * scale + shift, given its input's mean and variance (None when evaluating)."""
        mean, variance = statistics or (self.running_mean, self.running_var)
        if statistics:
            rows *= distributed.size()
            with torch.no_grad():
                self.num_batches_tracked.add_(1)
                self.running_mean.lerp_(mean, self.momentum)
                self.running_var.lerp_(variance * (rows / (rows - 1)), self.momentum)
        scale = self.weight * (variance + self.eps).rsqrt()
        return scale, self.bias - mean * scale
