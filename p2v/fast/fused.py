"""What runs as one Triton kernel on a card in bf16: its plain form, the sizes that fit, and the check between them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from p2v.fast.agreement import require_agreement
from p2v.geometry import dispatch
from p2v.hardware import full_precision

DTYPE = torch.bfloat16  # cards that have it also have the instructions that the kernels are written for
HEAD_WIDTHS, MAX_TOKENS = (16, 32, 64), 128  # a head must fit one program
PATCH_SIZES = (8, 16, 32, 64, 128)
TRIAL_ROWS = 5


def applies_to(x: Tensor) -> bool:
    return x.device.type in dispatch.KERNEL_DEVICES and x.dtype == DTYPE


def fits_attention(qkv: Tensor, heads: int) -> bool:
    return applies_to(qkv) and qkv.shape[1] <= MAX_TOKENS and qkv.shape[2] // (3 * heads) in HEAD_WIDTHS


def fits_patches(x: Tensor) -> bool:
    return applies_to(x) and x.shape[1] in PATCH_SIZES and x.shape[2] % 64 == 0


def attention(qkv: Tensor, heads: int, kept: Tensor | None, rate: float) -> Tensor:
    """(B, T, 3C) -> (B, T, C). Dropout at `rate` leaves the weights that are `kept` (B, heads, T, T)."""
    q, k, v = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    weights = (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1)
    if kept is not None:
        weights = weights * kept / (1 - rate)
    return (weights @ v).transpose(1, 2).flatten(2)


def pooled(x: Tensor, weight: Tensor) -> Tensor:
    """(P, K, inputs) -> (P, outputs)."""
    return F.linear(x, weight).max(1).values  # unlike amax, keeps only the winners for the backward pass


def rectified(x: Tensor, weight: Tensor, terms: Tensor) -> Tensor:
    """(P, K, inputs) -> (P, K, outputs), with `terms` (P, 1, outputs) as each patch's bias."""
    return F.linear(x, weight).add_(terms).relu_()


def run(plain: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """One of the three functions above, by its kernel if that works on this machine."""
    case = [_described(argument) if isinstance(argument, Tensor) else argument for argument in arguments]
    if works(plain, arguments[0].device, *case):
        return _kernel(plain)(*arguments)
    return plain(*arguments)


def works(plain: Callable[..., Tensor], device: torch.device, *case: Any) -> bool:
    """A compiled caller takes this as a constant."""
    return dispatch.passes(plain.__name__, _agrees, plain, device, *case)


def _kernel(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    from p2v.fast import attention_kernels, patch_kernels

    return getattr(attention_kernels if plain is attention else patch_kernels, plain.__name__)


def _described(tensor: Tensor) -> tuple[tuple[int, ...], torch.dtype]:
    """All that its machine code depends on: not the number of clouds or patches."""
    return (TRIAL_ROWS if tensor.ndim > 2 else len(tensor), *tensor.shape[1:]), tensor.dtype


def _agrees(plain: Callable[..., Tensor], device: torch.device, *case: Any) -> bool:
    def outcome(function: Callable[..., Tensor], widen: bool) -> dict[str, Tensor]:
        random = torch.Generator().manual_seed(0)  # a run's own draws must not depend on when this is checked

        def drawn(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            values = torch.randn(shape, generator=random).to(device, DTYPE)
            return values > 0 if dtype == torch.bool else values.to(torch.float32 if widen else dtype).requires_grad_()

        arguments = [drawn(*entry) if isinstance(entry, tuple) else entry for entry in case]
        inputs = [entry for entry in arguments if isinstance(entry, Tensor) and entry.requires_grad]
        with full_precision(inputs[0]):
            output = function(*arguments)
            gradients = torch.autograd.grad(output, inputs, drawn(output.shape, output.dtype))
        return {f"tensor {number}": tensor.float() for number, tensor in enumerate([output, *gradients])}

    with torch.inference_mode(False), torch.enable_grad():
        require_agreement(outcome(_kernel(plain), widen=False), outcome(plain, widen=True))
    return True
