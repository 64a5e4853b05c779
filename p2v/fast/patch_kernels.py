"""The tokenizer's wide layers in Triton. What follows a product is done before it leaves the registers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 128  # points by outputs. A tile holds whole patches.
_TILE, _DEPTH = tl.constexpr(TILE), tl.constexpr(64)


@triton.jit
def _product(x: tl.tensor, weight: tl.tensor, rows: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's tile as outputs by points, where a patch lies within few threads. Also its place."""
    across = (OUTPUTS + _TILE - 1) // _TILE
    first = (tl.program_id(0) // across).to(tl.int64) * _TILE
    point, output = first + tl.arange(0, _TILE), tl.program_id(0) % across * _TILE + tl.arange(0, _TILE)
    depth = tl.arange(0, _DEPTH)
    left = weight + (output % OUTPUTS)[:, None] * INPUTS + depth[None, :]
    right = x + tl.minimum(point, rows - 1)[None, :] * INPUTS + depth[:, None]
    product = tl.zeros((_TILE, _TILE), tl.float32)
    for done in range(0, INPUTS, _DEPTH):
        product = tl.dot(tl.load(left + done), tl.load(right + done), product)
    return product, first, output


@triton.jit(do_not_specialize=["rows"])
def pooled_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    pooled: tl.tensor,
    winners: tl.tensor,
    rows: tl.tensor,
    POINTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    product, first, output = _product(x, weight, rows, INPUTS, OUTPUTS)
    product += 0.0  # Triton 3.6's assembler for Hopper drops a product that is read only as integers
    # A point's number rides in the last bits, far below those of bf16, so one maximum also finds the winner.
    numbers = tl.arange(0, _TILE)[None, :] % POINTS
    tagged = (product.to(tl.int32, bitcast=True) & -POINTS | numbers).to(tl.float32, bitcast=True)
    best = tl.max(tl.reshape(tagged, (_TILE, _TILE // POINTS, POINTS)), 2)
    patch = first // POINTS + tl.arange(0, _TILE // POINTS)[None, :]
    place, real = patch * OUTPUTS + output[:, None], (patch * POINTS < rows) & (output[:, None] < OUTPUTS)
    tl.store(pooled + place, best, real)
    tl.store(winners + place, best.to(tl.int32, bitcast=True) & POINTS - 1, real)


@triton.jit(do_not_specialize=["rows"])
def rectified_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    terms: tl.tensor,
    rectified: tl.tensor,
    rows: tl.tensor,
    POINTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    product, first, output = _product(x, weight, rows, INPUTS, OUTPUTS)
    patch = first // POINTS + tl.arange(0, _TILE // POINTS)[None, :]
    term = tl.load(terms + patch * OUTPUTS + output[:, None], (patch * POINTS < rows) & (output[:, None] < OUTPUTS))
    by_patch = tl.reshape(product, (_TILE, _TILE // POINTS, POINTS)) + term[:, :, None]
    values = tl.reshape(tl.maximum(by_patch, 0.0), (_TILE, _TILE))
    point = first + tl.arange(0, _TILE)[None, :]
    tl.store(rectified + point * OUTPUTS + output[:, None], values, (point < rows) & (output[:, None] < OUTPUTS))


def _launch(kernel: Any, x: Tensor, weight: Tensor, *others: Tensor) -> None:
    (patches, points, inputs), outputs = x.shape, len(weight)
    tiles = -(-patches * points // TILE) * -(-outputs // TILE)
    kernel[(tiles,)](x, weight, *others, patches * points, POINTS=points, INPUTS=inputs, OUTPUTS=outputs)


def _linear_gradients(gradient: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return gradient @ weight, gradient.flatten(0, 1).T @ x.flatten(0, 1)


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        pooled = x.new_empty(len(x), len(weight))
        winners = torch.empty_like(pooled, dtype=torch.uint8)
        _launch(pooled_kernel, x, weight, pooled, winners)
        ctx.save_for_backward(x, weight, winners)
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, winners = ctx.saved_tensors
        has_won = winners[:, None] == torch.arange(x.shape[1], device=x.device, dtype=torch.uint8)[:, None]
        return _linear_gradients(torch.where(has_won, gradient[:, None], 0), x, weight)


class _Rectified(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, terms: Tensor) -> Tensor:
        rectified = x.new_empty(*x.shape[:2], len(weight))
        _launch(rectified_kernel, x, weight, terms, rectified)
        ctx.save_for_backward(x, weight, rectified)
        return rectified

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, rectified = ctx.saved_tensors
        gradient = torch.where(rectified > 0, gradient, 0)
        return *_linear_gradients(gradient, x, weight), gradient.sum(1, keepdim=True, dtype=torch.float32)


def pooled(x: Tensor, weight: Tensor) -> Tensor:
    return _Pooled.apply(x.contiguous(), weight.to(x.dtype).contiguous())


def rectified(x: Tensor, weight: Tensor, terms: Tensor) -> Tensor:
    return _Rectified.apply(x.contiguous(), weight.to(x.dtype).contiguous(), terms.contiguous())
