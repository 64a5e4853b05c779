"""The device and precision that a model runs with."""

import ctypes
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from p2v import distributed
from p2v.cards import cuda_problem
from p2v.errors import P2VError
from p2v.progress import notice

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU_DEVICES: tuple[str, ...] = ("cpu",)


def on_cpu(tensor: Tensor) -> bool:
    """Whether NumPy may see the tensor and loops over cache-sized pieces pay off."""
    return tensor.device.type in CPU_DEVICES and not torch.compiler.is_compiling()


def full_precision(tensor: Tensor) -> AbstractContextManager[Any]:
    """Suspend mixed precision, for geometry and statistics."""
    kind = tensor.device.type
    return nullcontext() if kind == "meta" else torch.autocast(kind, enabled=False)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator


def reseed(device: torch.device, *keys: int) -> None:
    seed = int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0])
    if device.type == "mps":
        torch.mps.manual_seed(seed)
    generator(device).manual_seed(seed)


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
    others = ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    kind, _, number = (name or "cuda").partition(":")
    if kind in others and number in ("", "0"):
        return torch.device(kind)
    problem = None
    if kind == "cuda" and (number.isdecimal() or not number):
        index = int(number or distributed.local_rank())
        if (problem := cuda_problem(index)) is None:
            return torch.device("cuda", index)
        if not name and not (index and torch.cuda.device_count()):  # under torchrun, all use a card or none does
            if problem:
                notice(f"The card is unused, so this is far slower. {problem}")
            return torch.device(others[0])
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())] + others
    raise P2VError(problem or f"There is no device {name or 'for this process'} here. Use {' or '.join(present)}.")


def keep_freed_memory() -> None:
    """Stop glibc from handing every large tensor back to the kernel, to fault it in again a step later."""
    trim_threshold, mmap_threshold = -1, -3
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
            ctypes.CDLL(None).mallopt(mmap_threshold, 2**28)
