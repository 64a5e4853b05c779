"""The fused kernels against float64, on a card or in Triton's interpreter."""

import torch
import torch.nn.functional as F

from p2v.fast import fused
from p2v.geometry import dispatch

# Sizes that fill a tile and sizes that leave padding: (clouds, tokens, heads, head width, dropout).
ATTENTION = [(3, 64, 6, 64, 0.0), (3, 23, 6, 64, 0.25), (2, 128, 2, 64, 0.25), (2, 5, 3, 16, 0.0)]
# (patches, points, inputs, outputs)
PATCHES = [(9, 32, 128, 256), (4, 32, 512, 384), (21, 8, 64, 96), (3, 16, 64, 128), (3, 128, 64, 130)]


def check_attention(device, clouds, tokens, heads, width, rate):
    kept = torch.rand(clouds, heads, tokens, tokens, device=device) >= rate if rate else None

    def expected(qkv):
        q, k, v = (part.unflatten(2, (heads, width)).transpose(1, 2) for part in qkv.chunk(3, 2))
        weights = F.scaled_dot_product_attention(q, k, torch.eye(tokens).to(q).expand(clouds, heads, -1, -1))
        return ((weights * kept / (1 - rate) if rate else weights) @ v).transpose(1, 2).flatten(2)

    qkv = torch.randn(clouds, tokens, 3 * heads * width)
    _compare(lambda qkv: fused.run(fused.attention, qkv, heads, kept, rate), expected, device, qkv)


def check_patches(device, patches, points, inputs, outputs):
    x, weight = torch.randn(patches, points, inputs), torch.randn(outputs, inputs)
    terms = 5 * torch.randn(patches, 1, outputs)
    _compare(lambda *both: fused.run(fused.pooled, *both), lambda x, w: (x @ w.T).amax(1), device, x, weight)
    _compare(
        lambda *all: fused.run(fused.rectified, *all), lambda x, w, t: (x @ w.T + t).relu(), device, x, weight, terms
    )


def _compare(kernel, expected, device, *values):
    narrow = [value.to(device, fused.DTYPE).requires_grad_() for value in values]
    wide = [value.detach().double().requires_grad_() for value in narrow]
    ours, theirs = kernel(*narrow), expected(*wide)
    assert not dispatch._failed
    gradient = torch.randn_like(ours)
    ours = [ours, *torch.autograd.grad(ours, narrow, gradient)]
    theirs = [theirs, *torch.autograd.grad(theirs, wide, gradient.double())]
    errors = [((a - b).norm() / b.norm()).item() for a, b in zip(ours, theirs)]
    assert max(errors) < 0.01, errors
