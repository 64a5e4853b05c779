"""Several processes under torchrun. With one process, everything here does nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from p2v.errors import P2VError

_host_group: Any = None  # gloo, so that agreeing on a flag never waits for a GPU


def size() -> int:
    return dist.get_world_size() if _host_group is not None else 1


def rank() -> int:
    return dist.get_rank() if _host_group is not None else 0


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    global _host_group
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    _host_group = dist.new_group(backend="gloo", timeout=timedelta(hours=12))
    try:
        yield
    finally:
        _host_group = None
        dist.destroy_process_group()


@contextmanager
def alone() -> Iterator[None]:
    """Work as if there were no other process."""
    global _host_group
    group, _host_group = _host_group, None
    try:
        yield
    finally:
        _host_group = group


def gather[T](value: T) -> list[T]:
    """Every process's value, in rank order."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value, _host_group)
    return values


def anyone(flag: bool) -> bool:
    if size() == 1:
        return flag
    votes = torch.tensor(int(flag))
    dist.all_reduce(votes, group=_host_group)
    return bool(votes)


def from_first[T](action: Callable[[], T]) -> T:
    """Act in the first process alone, and share the result or the error."""
    outcome: Any = None
    if rank() == 0:
        try:
            outcome = action()
        except (P2VError, OSError) as error:
            outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def mean(tensor: Tensor) -> Tensor:
    """The differentiable mean over processes, which all hold equally many clouds."""
    return tensor if _host_group is None else _Mean.apply(tensor)


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        share = (tensor / size()).contiguous()
        dist.all_reduce(share)
        return share

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Mean.forward(ctx, gradient)
