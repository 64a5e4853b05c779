"""The tokenizer, with less arithmetic and a fraction of the memory traffic.

1. `mix` splits into a half that sees the patch maximum, once per patch, and a half that follows `widen`
   directly, so the two multiply into one matrix. The concatenation is never built.
2. Both BatchNorms follow linear maps, so their batch statistics follow from the mean and covariance
   of a narrow input. They then fold into the weights, and autograd differentiates the whole.
3. Given those statistics, patches are independent: the wide layers run in cache-sized pieces, and
   without a graph for masked patches.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from p2v import distributed
from p2v.fast import fused
from p2v.fast.batchnorm import GlobalBatchNorm, moments
from p2v.fast.linear import linear
from p2v.fast.pooling import pooled_linear
from p2v.hardware import full_precision, on_cpu, widened
from p2v.models.backbone import Backbone
from p2v.models.tokenizer import Tokenizer

PIECE_VALUES = 2**20  # of the widest activation


class FastTokenizer(Tokenizer):
    norm1: GlobalBatchNorm
    norm2: GlobalBatchNorm

    def forward(self, patches: Tensor, visible: int | None = None) -> Tensor:
        return self.compute(patches, visible)

    def compute(self, patches: Tensor, visible: int | None) -> Tensor:
        batch, count, size, _ = patches.shape
        patches = patches.transpose(0, 1).flatten(0, 1)  # (T * B, K, 3): visible patches come first
        with_graph = (count if visible is None else visible) * batch
        piece = max(1, PIECE_VALUES // (size * self.mix.in_features)) if on_cpu(patches) else count * batch
        sizes = _pieces(with_graph, piece) + _pieces(count * batch - with_graph, piece)

        lift = self._folded_lift(patches)
        homogeneous = F.pad(patches, (0, 1), value=1.0)
        hidden = [F.linear(part, lift).relu_() for part in homogeneous.split(sizes)]
        pooled = torch.cat([pooled_linear(part, self.widen.weight) for part in hidden])
        mix, patch_terms = self._folded_mix(hidden, pooled)

        tokens = []
        for number, (part, term) in enumerate(zip(hidden, patch_terms.split(sizes))):
            with torch.set_grad_enabled(torch.is_grad_enabled() and sum(sizes[:number]) < with_graph):
                tokens.append(pooled_linear(_rectified(part, mix, term[:, None]), self.project.weight))
        return (torch.cat(tokens) + self.project.bias).unflatten(0, (count, batch)).transpose(0, 1)

    def _folded_lift(self, patches: Tensor) -> Tensor:
        """`lift` and `norm1` as one matrix on a point's channels and a 1."""
        weight, statistics = self.lift.weight, None
        with full_precision(patches):
            if self.norm1.training:
                columns = patches.flatten(0, 1).T.contiguous()
                mean = distributed.mean(columns.mean(1))
                columns = columns - mean[:, None]
                covariance = distributed.mean((columns[:, None] * columns).mean(2))
                statistics = weight @ mean, _mapped_variance(weight, covariance)
            scale, shift = self.norm1.folded(statistics, patches.shape[0] * patches.shape[1])
        return torch.cat([weight * scale[:, None], shift[:, None]], 1)

    def _folded_mix(self, hidden: list[Tensor], pooled: Tensor) -> tuple[Tensor, Tensor]:
        """`widen`, `mix` and `norm2` as a matrix on `hidden`, plus a term per patch."""
        on_pooled, on_local = self.mix.weight.chunk(2, 1)
        terms = widened(linear(pooled, on_pooled))
        points, statistics = pooled.shape[0] * hidden[0].shape[1], None
        with full_precision(pooled):
            weight = on_local @ self.widen.weight
            terms = terms + (on_pooled + on_local) @ self.widen.bias
            if self.norm2.training:
                # Total variance = variance of the patch means + mean variance within a patch.
                means, scatters = zip(
                    *(_PatchMoments.apply(part if fused.applies_to(part) else widened(part)) for part in hidden)
                )
                mean, between = moments(torch.addmm(terms, torch.cat(means), weight.T))
                covariance = distributed.mean(torch.stack(scatters).sum(0) / points)
                statistics = mean, between + _mapped_variance(weight, covariance)
            scale, shift = self.norm2.folded(statistics, points)
        return weight * scale[:, None], torch.addcmul(shift, terms, scale)


class FastBackbone(Backbone):
    def tokenize(self, patches: Tensor, visible: int | None = None) -> Tensor:
        return self.tokenizer(patches, visible)


def _pieces(total: int, piece: int) -> list[int]:
    if total == piece:  # also when the batch size is symbolic
        return [total]
    return [min(piece, total - start) for start in range(0, total, piece)] if total else []


def _rectified(x: Tensor, weight: Tensor, terms: Tensor) -> Tensor:
    if fused.fits_patches(x):
        return fused.run(fused.rectified, x, weight, terms)
    return linear(x, weight).add_(terms).relu_()


def _mapped_variance(weight: Tensor, covariance: Tensor) -> Tensor:
    return (weight @ covariance * weight).sum(1).clamp(min=0)


class _PatchMoments(torch.autograd.Function):
    """(P, K, C) -> each patch's mean (P, C), and the summed scatter around those means (C, C).

    Autograd would spend two matrix products and several passes on what symmetry does in one. On a card, `x` may
    stay in bf16: the sums are still in fp32, and the rounding of their terms averages out.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        means = widened(x).mean(1)
        centered = (x - means[:, None]).to(x.dtype)
        ctx.save_for_backward(centered)
        rows = centered.flatten(0, 1)
        return means, rows.T @ rows if x.dtype == means.dtype else torch.mm(rows.T, rows, out_dtype=means.dtype)

    @staticmethod
    def backward(ctx: Any, for_means: Tensor, for_scatter: Tensor) -> Tensor:
        (centered,) = ctx.saved_tensors
        symmetric = (for_scatter + for_scatter.T).to(centered.dtype)
        return (centered @ symmetric).add_(for_means[:, None] / centered.shape[1])
