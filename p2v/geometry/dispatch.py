"""Hands out a Triton kernel once it has agreed with plain PyTorch on this machine."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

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
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # unless told, Triton 3.9 warns and 3.10 splits multiply-adds


def kernel_for(name: str, points: Tensor, count: int, agrees: Check) -> Kernel | None:
    if points.device.type not in KERNEL_DEVICES or torch.compiler.is_compiling() or points.shape[1] > MAX_POINTS:
        return None
    # Clouds up to the same power of two share their machine code, and so its check.
    block = 1 << (points.shape[1] - 1).bit_length()
    return _kernel(name) if passes(name, _tried_on_clouds, name, points.device, block, count, agrees) else None


def passes(name: str, check: Callable[..., bool], *case: Any) -> bool:
    """Each case is checked once. A kernel that fails one is off for all, and one line says why."""
    return name not in _failed and _verified(name, check, *case)


@functools.cache
def _verified(name: str, check: Callable[..., bool], *case: Any) -> bool:
    try:
        if check(*case):
            return True
        reason = "it disagrees with the plain path."
    except torch.OutOfMemoryError:
        raise  # no fault of the kernel's
    except Exception as error:
        reason = f"{first_line(error)}.{triton_remedy()}"
    _failed.add(name)
    notice(f"The {name} kernel is off, so this is slower: {reason}")
    return False


def _kernel(name: str) -> Kernel:
    return getattr(importlib.import_module("p2v.geometry.kernels"), name)


def _tried_on_clouds(name: str, device: torch.device, block: int, count: int, agrees: Check) -> bool:
    # Whole-number coordinates make both sides exact, and a block that is not full tries its padding.
    points = torch.randint(-500, 500, (2, max(block - 1, count), 3), generator=torch.Generator().manual_seed(0))
    return agrees(_kernel(name), points.to(device, torch.float32), count)
