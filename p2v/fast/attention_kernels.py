"""Attention among few tokens. One Triton program holds a whole head, so the backward pass needs nothing saved."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _places(TOKENS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """Where this program's head lies among the queries and in the output, and which of its rows are tokens."""
    cloud, head = tl.program_id(0).to(tl.int64) // HEADS, tl.program_id(0) % HEADS
    token = tl.arange(0, BLOCK)[:, None]
    start = (cloud * TOKENS + token) * HEADS * WIDTH
    channel = head * WIDTH + tl.arange(0, WIDTH)[None, :]
    return 3 * start + channel, start + channel, token < TOKENS


@triton.jit
def _weights(q: tl.tensor, k: tl.tensor, TOKENS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    scores = tl.dot(q, tl.trans(k)) * WIDTH**-0.5
    scores = tl.where(tl.arange(0, BLOCK)[None, :] < TOKENS, scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    return weights * (1 / tl.sum(weights, 1))[:, None]


@triton.jit
def _dropout(kept: tl.tensor, RATE: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The factor on each weight."""
    factor = tl.full((BLOCK, BLOCK), 1 / (1 - RATE), tl.float32)
    if RATE > 0:
        query, key = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
        own = kept + (tl.program_id(0).to(tl.int64) * TOKENS + query) * TOKENS + key
        factor = tl.where(tl.load(own, (query < TOKENS) & (key < TOKENS), 0), factor, 0.0)
    return factor


@triton.jit
def forward_kernel(
    qkv: tl.tensor,
    kept: tl.tensor,
    output: tl.tensor,
    RATE: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    in_qkv, in_output, real = _places(TOKENS, HEADS, WIDTH, BLOCK)
    q = tl.load(qkv + in_qkv, real, 0.0)
    k = tl.load(qkv + in_qkv + HEADS * WIDTH, real, 0.0)
    v = tl.load(qkv + in_qkv + 2 * HEADS * WIDTH, real, 0.0)
    weights = _weights(q, k, TOKENS, WIDTH, BLOCK) * _dropout(kept, RATE, TOKENS, BLOCK)
    tl.store(output + in_output, tl.dot(weights.to(v.dtype), v), real)


@triton.jit
def backward_kernel(
    qkv: tl.tensor,
    kept: tl.tensor,
    for_output: tl.tensor,
    for_qkv: tl.tensor,
    RATE: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    in_qkv, in_output, real = _places(TOKENS, HEADS, WIDTH, BLOCK)
    q = tl.load(qkv + in_qkv, real, 0.0)
    k = tl.load(qkv + in_qkv + HEADS * WIDTH, real, 0.0)
    v = tl.load(qkv + in_qkv + 2 * HEADS * WIDTH, real, 0.0)
    gradient = tl.load(for_output + in_output, real, 0.0)
    weights, factor = _weights(q, k, TOKENS, WIDTH, BLOCK), _dropout(kept, RATE, TOKENS, BLOCK)
    for_v = tl.dot(tl.trans((weights * factor).to(v.dtype)), gradient)
    tl.store(for_qkv + in_qkv + 2 * HEADS * WIDTH, for_v, real)
    for_weights = tl.dot(gradient, tl.trans(v)) * factor
    for_scores = weights * (for_weights - tl.sum(for_weights * weights, 1)[:, None])
    for_products = (for_scores * WIDTH**-0.5).to(q.dtype)
    tl.store(for_qkv + in_qkv, tl.dot(for_products, k), real)
    tl.store(for_qkv + in_qkv + HEADS * WIDTH, tl.dot(tl.trans(for_products), q), real)


def launch_options(shape: tuple[int, ...], heads: int, rate: float) -> dict[str, Any]:
    _, tokens, channels = shape
    block = max(1 << (tokens - 1).bit_length(), 16)
    sizes = {"TOKENS": tokens, "HEADS": heads, "WIDTH": channels // (3 * heads), "BLOCK": block}
    return {"RATE": rate, **sizes, "num_warps": block // 16}


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: int, kept: Tensor | None, rate: float) -> Tensor:
        ctx.save_for_backward(qkv, kept)
        ctx.heads, ctx.rate = heads, rate
        output = qkv.new_empty(*qkv.shape[:2], qkv.shape[2] // 3)
        forward_kernel[(len(qkv) * heads,)](qkv, kept, output, **launch_options(qkv.shape, heads, rate))
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        qkv, kept = ctx.saved_tensors
        for_qkv, options = torch.empty_like(qkv), launch_options(qkv.shape, ctx.heads, ctx.rate)
        backward_kernel[(len(qkv) * ctx.heads,)](qkv, kept, gradient.contiguous(), for_qkv, **options)
        return for_qkv, None, None, None


def attention(qkv: Tensor, heads: int, kept: Tensor | None, rate: float) -> Tensor:
    return _Attention.apply(qkv.contiguous(), heads, kept, rate)
