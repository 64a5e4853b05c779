"""Hands out a Triton kernel once it has agreed with plain PyTorch on this machine."""

import functools
import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from p2v.cards import triton_remedy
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
    # Clouds up to the same power of two share their machine code, and so its check.
    return _verified(name, points.device, 1 << (points.shape[1] - 1).bit_length(), count, agrees)


@functools.cache
def _verified(name: str, device: torch.device, block: int, count: int, agrees: Check) -> Kernel | None:
    # Whole-number coordinates make both sides exact, and a block that is not full tries its padding.
    points = torch.randint(-500, 500, (2, max(block - 1, count), 3), generator=torch.Generator().manual_seed(0))
    try:
        kernel = getattr(importlib.import_module("p2v.geometry.kernels"), name)
        if agrees(kernel, points.to(device, torch.float32), count):
            return kernel
        reason = "it disagrees with the plain path."
    except torch.OutOfMemoryError:
        raise  # no fault of the kernel's
    except Exception as error:
        reason = f"{first_line(error)}.{triton_remedy()}"
    _failed.add(name)
    notice(f"The {name} kernel is off, so this is slower: {reason}")
    return None
