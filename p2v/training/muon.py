"""Muon: momentum, orthogonalised, for the matrices of hidden layers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """The update of `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`.

    PyTorch's own cannot skip a bad step without asking the host, and works one matrix at a time in
    bf16, which most CPUs only emulate. This one stacks the matrices of each shape.
    """

    found_inf: Tensor | float = 0.0  # 1 skips a step, as in fused AdamW

    def __init__(self, matrices: Iterable[Tensor], lr: Tensor, weight_decay: float, dtype: torch.dtype) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for matrix in matrices:
            by_shape.setdefault(matrix.shape, []).append(matrix)
        groups = [{"params": group} for group in by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            matrices = [matrix for matrix in group["params"] if matrix.grad is not None]
            if not matrices:
                continue
            for matrix in matrices:
                if not self.state[matrix]:
                    self.state[matrix]["momentum"] = torch.zeros_like(matrix)
            momenta = [self.state[matrix]["momentum"] for matrix in matrices]
            good = 1 - self.found_inf
            gradients = torch.stack([matrix.grad for matrix in matrices]).nan_to_num_(0, 0, 0)
            momentum = torch.stack(momenta).lerp_(gradients, 0.05 * good)
            torch._foreach_copy_(momenta, momentum.unbind())
            update = orthogonalized(gradients.lerp_(momentum, 0.95), self.dtype)
            rate = group["lr"] * good
            torch._foreach_mul_(matrices, 1 - rate * group["weight_decay"])
            torch._foreach_sub_(matrices, (update * (rate * 0.2 * max(update.shape[1:]) ** 0.5)).unbind())


def orthogonalized(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Five Newton-Schulz steps, which bring all singular values close to 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).to(matrices.dtype)
