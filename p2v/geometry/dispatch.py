"""Hands out a Triton kernel once it has agreed with plain PyTorch on this machine."""

import functools
import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from p2v.errors import first_line
from p2v.progress import notice

Kernel = Callable[..., Tensor]
Check = Callable[[Kernel, Tensor, int], bool]

KERNEL_DEVICES: tuple[str, ...] = ("cuda",)
MAX_POINTS = 16384  # a cloud must fit one program's registers
_failed: set[str] = set()


def kernel_for(name: str, points: Tensor, count: int, agrees: Check) -> Kernel | None:
    if points.device.type not in KERNEL_DEVICES or torch.compiler.is_compiling():
        return None
    if points.shape[1] > MAX_POINTS or name in _failed:
        return None
    return _verified(name, points.device, points.shape[1], count, agrees)


@functools.cache
def _verified(name: str, device: torch.device, size: int, count: int, agrees: Check) -> Kernel | None:
    # Whole-number coordinates make both sides exact.
    points = torch.randint(-500, 500, (2, size, 3), generator=torch.Generator().manual_seed(0))
    try:
        kernel = getattr(importlib.import_module("p2v.geometry.kernels"), name)
        if agrees(kernel, points.to(device, torch.float32), count):
            return kernel
        reason = "it disagrees with the plain path"
    except Exception as error:  # no Triton, no C compiler, or a card that Triton does not support
        reason = first_line(error)
    _failed.add(name)
    notice(f"The {name} kernel is off, so this is slower: {reason}")
    return None
