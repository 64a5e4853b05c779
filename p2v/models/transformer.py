"""A pre-norm Transformer that adds the positions before every block."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from p2v.hardware import on_host
from p2v.models.linear import Linear, linear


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
    worth_copying = on_host(x) and rate * x.shape[2] >= 16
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
    if on_host(q) and q.dtype == torch.bfloat16:  # where the fused kernel is several times slower
        return F.dropout((q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1), dropout) @ v
    return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout)


class Block(nn.Module):
    def __init__(self, dim: int, heads: int, attention_dropout: float) -> None:
        super().__init__()
        self.heads, self.attention_dropout = heads, attention_dropout
        self.norm1 = nn.LayerNorm(dim)
        self.qkv = Linear(dim, 3 * dim)
        self.merge = Linear(dim, dim)
        self.norm2 = nn.LayerNorm(dim)
        self.expand = Linear(dim, 4 * dim)
        self.contract = Linear(4 * dim, dim)

    def forward(
        self, x: Tensor, position: Tensor, context: Tensor | None, first: int, drops: list[Survivors | None]
    ) -> Tensor:
        """Outputs for the tokens from `first` on, which attend to `context` or else to all of `x`."""
        x = x + position
        if first:
            x, context = x[:, first:], x
        x = _residual(x, self.attend, drops[0], *([x] if context is None else [x, context]))
        return _residual(x, self.feed_forward, drops[1], x)

    def attend(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        dim = x.shape[2]
        if context is None:
            projected = self.qkv(self.norm1(x)).chunk(3, 2)
        else:
            weights, biases = self.qkv.weight.split([dim, 2 * dim]), self.qkv.bias.split([dim, 2 * dim])
            queries, both = map(linear, (self.norm1(x), self.norm1(context)), weights, biases)
            projected = (queries, *both.chunk(2, 2))
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in projected)
        dropout = self.attention_dropout if self.training else 0.0
        return self.merge(_attention(q, k, v, dropout).transpose(1, 2).flatten(2))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.contract(F.gelu(self.expand(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, dim: int, depth: int, heads: int, drop_path: float, attention_dropout: float) -> None:
        super().__init__()
        self.drop_rates = [drop_path * number / max(depth - 1, 1) for number in range(depth)]
        self.blocks = nn.ModuleList(Block(dim, heads, attention_dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(dim)

    def states(self, x: Tensor, position: Tensor, first: int = 0, context: Tensor | None = None) -> Iterator[Tensor]:
        """Each block's output for the tokens from `first` on. The last block computes no others."""
        x, position = x.contiguous(), position.contiguous()
        for block, rate in zip(self.blocks, self.drop_rates):
            last = block is self.blocks[-1]
            drops = [draw_survivors(x, rate) if self.training and rate else None for _ in range(2)]
            x = block(x, position, context, first if last else 0, drops)
            yield x if last else x[:, first:]

    def forward(self, x: Tensor, position: Tensor, first: int = 0, context: Tensor | None = None) -> Tensor:
        for state in self.states(x, position, first, context):
            x = state
        return self.norm(x)


def normalized(x: Tensor) -> Tensor:
    """LayerNorm without parameters."""
    return F.layer_norm(x, x.shape[-1:])
