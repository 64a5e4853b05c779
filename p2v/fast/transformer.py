"""The Transformer, without computing what is thrown away: dropped clouds, and outputs that are skipped."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from p2v.fast import fused
from p2v.fast.linear import linear
from p2v.hardware import on_cpu
from p2v.models.transformer import Block, Transformer


class Survivors(NamedTuple):
    """The clouds that pass through one residual branch under drop path."""

    rows: Tensor | None  # None: all
    scale: Tensor  # (rows, 1, 1): 0 or 1 / (1 - rate)


def draw_survivors(x: Tensor, rate: float) -> Survivors:
    """Drop each cloud with probability `rate`.

    On a CPU, floor(rate * B) clouds are left out of the computation, and zeros in the scale make up
    the remaining probability. A GPU gains more from all blocks sharing one compiled shape.
    """
    batch = len(x)
    worth_copying = on_cpu(x) and rate * x.shape[2] >= 16
    kept = batch - int(rate * batch) if worth_copying else batch
    rows = torch.randperm(batch)[:kept] if kept < batch else None
    survives = torch.rand(kept, 1, 1, device=x.device) < (1 - rate) * batch / kept
    return Survivors(rows, survives.to(x.dtype) / (1 - rate))


def _residual(x: Tensor, branch: Callable[..., Tensor], drop: Survivors | None, *inputs: Tensor) -> Tensor:
    if drop is None:
        return x + branch(*inputs)
    if drop.rows is None:
        return torch.addcmul(x, branch(*inputs), drop.scale)
    update = branch(*(tensor.index_select(0, drop.rows) for tensor in inputs))
    return x.index_add(0, drop.rows, update * drop.scale)


def _attention(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    if on_cpu(q) and q.dtype == torch.bfloat16:  # where the fused kernel is several times slower
        return F.dropout((q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1), dropout) @ v
    return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout)


def _fused_attention(qkv: Tensor, heads: int, dropout: float) -> Tensor:
    (batch, tokens, _), kept = qkv.shape, None
    if dropout:
        kept = qkv.new_empty(batch, heads, tokens, tokens, dtype=torch.bool).bernoulli_(1 - dropout)
    return fused.run(fused.attention, qkv, heads, kept, dropout)


class FastBlock(Block):
    def forward(
        self, x: Tensor, context: Tensor | None = None, position: Tensor | None = None, skip: int = 0
    ) -> Tensor:
        """Also adds the positions, and computes no output for the first `skip` tokens."""
        # Drawn outside `compute`, so that blocks of all rates share one compiled form.
        drops = [draw_survivors(x, self.drop_rate) if self.training and self.drop_rate else None for _ in range(2)]
        return self.compute(x, context, position, skip, drops)

    def compute(
        self, x: Tensor, context: Tensor | None, position: Tensor | None, skip: int, drops: list[Survivors | None]
    ) -> Tensor:
        if position is not None:
            x = x + position
        if skip and on_cpu(x):  # a card gains more from the kernel for tokens that attend to each other
            x, context, skip = x[:, skip:], x if context is None else context, 0
        x = _residual(x, self.attend, drops[0], *([x] if context is None else [x, context]))[:, skip:]
        return _residual(x, self.feed_forward, drops[1], x)

    def attend(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        dim, dropout = x.shape[2], self.attention_dropout if self.training else 0.0
        if context is None:
            qkv = self.qkv(self.norm1(x))
            if fused.fits_attention(qkv, self.heads):
                return self.merge(_fused_attention(qkv, self.heads, dropout))
            projected = qkv.chunk(3, 2)
        else:
            weights, biases = self.qkv.weight.split([dim, 2 * dim]), self.qkv.bias.split([dim, 2 * dim])
            queries, both = map(linear, (self.norm1(x), self.norm1(context)), weights, biases)
            projected = (queries, *both.chunk(2, 2))
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in projected)
        return self.merge(_attention(q, k, v, dropout).transpose(1, 2).flatten(2))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.contract(linear(self.norm2(x), self.expand.weight, self.expand.bias, self.gelu))


class FastTransformer(Transformer):
    def states(self, x: Tensor, position: Tensor, skip: int = 0, context: Tensor | None = None) -> Iterator[Tensor]:
        x, position = x.contiguous(), position.contiguous()
        *earlier, last = self.blocks
        for block in earlier:
            x = block(x, context, position)
            yield x[:, skip:]
        yield last(x, context, position, skip)
