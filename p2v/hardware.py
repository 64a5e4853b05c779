"""The device and precision that a model runs with."""

import ctypes
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from p2v import distributed
from p2v.errors import P2VError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HOST_DEVICES: tuple[str, ...] = ("cpu",)


def on_host(tensor: Tensor) -> bool:
    """Whether NumPy may see the tensor and loops over cache-sized pieces pay off."""
    return tensor.device.type in HOST_DEVICES and not torch.compiler.is_compiling()


def full_precision(tensor: Tensor) -> AbstractContextManager[Any]:
    """Suspend mixed precision, for geometry and statistics."""
    kind = tensor.device.type
    return nullcontext() if kind == "meta" else torch.autocast(kind, enabled=False)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @classmethod
    def choose(cls, device: str | None = None, precision: str | None = None) -> "Hardware":
        chosen = _device(device)
        if chosen.type == "cuda":
            torch.cuda.set_device(chosen)
            has_bf16 = torch.cuda.get_device_capability(chosen)[0] >= 8
            if precision == "bf16" and not has_bf16:
                raise P2VError("This card has no bf16 arithmetic. Use --precision fp16.")
            default = "bf16" if has_bf16 else "fp16"
        else:
            features = torch.cpu.get_capabilities() if chosen.type == "cpu" else {}
            default = "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"
        if precision not in (None, *DTYPES):
            raise P2VError(f"Unknown precision {precision}. Choose from {', '.join(DTYPES)}.")
        return cls(chosen, precision or default)

    @property
    def cuda(self) -> bool:
        return self.device.type == "cuda"

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return nullcontext()
        # Cached casts would be frozen into a captured step.
        return torch.autocast(self.device.type, DTYPES[self.precision], cache_enabled=not self.cuda)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.cuda else self.device.type
        return f"{name}, {self.precision}"


def _device(name: str | None) -> torch.device:
    available = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in available.items() if count]
    kind, _, number = (name or present[0]).partition(":")
    default = distributed.local_rank() if kind == "cuda" else 0
    index = int(number) if number.isdecimal() else -1 if number else default
    if not 0 <= index < available.get(kind, 0):
        raise P2VError(f"There is no device {name or f'{kind}:{index}'} here. Use {' or '.join(present)}.")
    return torch.device(kind, index) if kind == "cuda" else torch.device(kind)


def keep_freed_memory() -> None:
    """Stop glibc from handing every large tensor back to the kernel, to fault it in again a step later."""
    trim_threshold, mmap_threshold = -1, -3
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
            ctypes.CDLL(None).mallopt(mmap_threshold, 2**28)
