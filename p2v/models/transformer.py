"""A pre-norm Transformer that adds the positions before every block."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, dim: int, heads: int, drop_rate: float, attention_dropout: float) -> None:
        super().__init__()
        self.heads, self.drop_rate, self.attention_dropout = heads, drop_rate, attention_dropout
        self.norm1 = nn.LayerNorm(dim)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.merge = nn.Linear(dim, dim)
        self.norm2 = nn.LayerNorm(dim)
        self.expand = nn.Linear(dim, 4 * dim)
        self.gelu = nn.GELU()
        self.contract = nn.Linear(4 * dim, dim)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """(B, T, C) -> (B, T, C). The tokens attend to each other, or else to `context`."""
        x = x + self.drop_path(self.attend(x, context))
        return x + self.drop_path(self.feed_forward(x))

    def attend(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).chunk(3, 2)
        if context is not None:
            _, k, v = self.qkv(self.norm1(context)).chunk(3, 2)
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (q, k, v))  # (B, heads, T, C')
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=self.attention_dropout if self.training else 0.0)
        return self.merge(attended.transpose(1, 2).flatten(2))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.contract(self.gelu(self.expand(self.norm2(x))))

    def drop_path(self, branch: Tensor) -> Tensor:
        """In training, each cloud skips the branch with probability `drop_rate`."""
        return branch * F.dropout(torch.ones_like(branch[:, :1, :1]), self.drop_rate, self.training)


class Transformer(nn.Module):
    def __init__(self, dim: int, depth: int, heads: int, drop_path: float, attention_dropout: float) -> None:
        super().__init__()
        rates = [drop_path * number / max(depth - 1, 1) for number in range(depth)]
        self.blocks = nn.ModuleList(Block(dim, heads, rate, attention_dropout) for rate in rates)
        self.norm = nn.LayerNorm(dim)

    def states(self, x: Tensor, position: Tensor, skip: int = 0, context: Tensor | None = None) -> Iterator[Tensor]:
        """Each block's output, without its first `skip` tokens."""
        for block in self.blocks:
            x = block(x + position) if context is None else block(x + position, context)
            yield x[:, skip:]

    def forward(self, x: Tensor, position: Tensor, skip: int = 0, context: Tensor | None = None) -> Tensor:
        for state in self.states(x, position, skip, context):
            x = state
        return self.norm(x)


def normalized(x: Tensor) -> Tensor:
    """LayerNorm without parameters."""
    return F.layer_norm(x, x.shape[-1:])
