"""One optimiser step. Its shapes are fixed and nothing in it waits for the host."""

import gc
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from p2v import distributed, fast
from p2v.data.batches import Batch
from p2v.fast.agreement import Groups, by_layer
from p2v.fast.capture import Captured, State
from p2v.fast.compiling import compile_checked
from p2v.hardware import Hardware, reseed
from p2v.progress import notice
from p2v.tasks.task import Task
from p2v.training.optimizer import Optimizer, learning_rate

# Not cuDNN's, the default on an H100, which is reported to give NaN gradients in long bf16 runs.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Step(State):
    def __init__(self, task: Task, hardware: Hardware, steps_per_epoch: int) -> None:
        self.hardware, self.steps_per_epoch = hardware, steps_per_epoch
        self.task = fast.rewritten(task.to(hardware.device))
        machine = task.settings.machine
        self.micro_batch = machine.micro_batch or (512 if hardware.cuda else 128)
        self.compile = hardware.cuda and machine.compile
        # A replay runs no Python, so it would bypass hooks and whatever a changed part does on the host.
        self.capture = hardware.cuda and machine.capture and not fast.changed_parts(task)
        self.optimizer = Optimizer(self.task, task.settings.train, hardware)
        names = ("loss_sum", "good_steps", "skipped", "skipped_in_a_row")
        self.counters = {name: torch.zeros((), device=hardware.device) for name in names}
        self.network: nn.Module = self.task
        self.update: Callable[[Batch], Tensor] | None = None

    def __call__(self, batch: Batch, number: int) -> None:
        """Step `number`, counted from 0. Its schedule and random draws depend on nothing else."""
        settings, epoch = self.task.settings, number / self.steps_per_epoch
        if not self.task.training:
            self.task.train()
        if self.task.before_step(epoch):
            self.update = None
        self.optimizer.rate.fill_(learning_rate(settings.train, epoch))

        def attempt() -> None:
            self.update = self.update or self._prepare(batch)
            reseed(self.hardware.device, settings.seed, number, distributed.rank())
            self.update(batch)

        self._in_passes_that_fit(attempt, batch)
        self.task.after_step(epoch)

    def _prepare(self, batch: Batch) -> Callable[[Batch], Tensor]:
        """Wrappers and captured steps are tied to the size of a pass and to the set of weights that train."""
        self.network = self.task.train()
        if distributed.size() > 1:  # one process cannot retry a step alone, so they settle the size beforehand
            with distributed.alone():
                self._in_passes_that_fit(lambda: self._trial(batch), batch)
            self.micro_batch = min(distributed.gather(self.micro_batch))
        if self.compile:
            self.compile = compile_checked(self.task, lambda: self._trial(batch))
        if distributed.size() > 1:
            self.network = DistributedDataParallel(self.task)
        elif self.capture:
            torch.cuda.empty_cache()  # what the trials cached is of no use to another stream
            return Captured(self._update, "training step", self)
        return self._update

    def _in_passes_that_fit(self, attempt: Callable[[], object], batch: Batch) -> None:
        """Whenever memory runs out, halve the passes and try again."""
        while True:
            try:
                attempt()
                return
            except torch.OutOfMemoryError:
                clouds = len(self._passes(batch)[0]["points"])
                if clouds < 4 or distributed.size() > 1:
                    raise
            # Only here has the error let go of the failed pass's tensors.
            self.micro_batch, self.update = math.ceil(clouds / 2), None
            self.task.zero_grad()
            self.optimizer.restore_scale(self.optimizer.scaler.state_dict())
            gc.collect()
            torch.cuda.empty_cache()
            notice(f"Out of memory, so the batch goes in passes of {self.micro_batch} clouds.")

    def _passes(self, batch: Batch) -> list[Batch]:
        clouds = len(batch["points"])
        count = max(1, min(math.ceil(clouds / self.micro_batch), clouds // 2))  # BatchNorm needs two
        return [dict(zip(batch, piece)) for piece in zip(*(rows.tensor_split(count) for rows in batch.values()))]

    def _backward(self, piece: Batch, share: float) -> Tensor:
        with self.hardware.autocast(), sdpa_kernel(ATTENTION) if self.hardware.cuda else nullcontext():
            loss = self.network(piece) * share
        self.optimizer.scaler.scale(loss).backward()
        return loss.detach()

    def _trial(self, batch: Batch) -> Groups:
        """The gradients of one pass, always with the same random draws. It leaves no trace."""
        undo = _snapshot(self.task, list(self.task.buffers()))
        try:
            reseed(self.hardware.device, 0)
            self._backward(self._passes(batch)[0], 1 / 64)  # so that fp16 does not overflow
            return by_layer((name, w.grad) for name, w in self.task.named_parameters() if w.grad is not None)
        finally:
            undo()

    def _update(self, batch: Batch) -> Tensor:
        statistics = list(self.task.buffers())
        before = [buffer.clone() for buffer in statistics]
        passes, loss = self._passes(batch), torch.zeros_like(self.optimizer.rate)
        try:
            for piece in passes:
                hold_back = isinstance(self.network, DistributedDataParallel) and piece is not passes[-1]
                with self.network.no_sync() if hold_back else nullcontext():  # type: ignore[operator]
                    loss += self._backward(piece, len(piece["points"]) / len(batch["points"]))
        except torch.OutOfMemoryError:
            for buffer, old in zip(statistics, before):
                buffer.copy_(old)
            raise
        loss = distributed.mean(loss)

        # A non-finite batch must leave no trace: the optimiser skips it, and statistics go back.
        watched = torch.cat([tensor.flatten() for tensor in (loss, *statistics) if tensor.is_floating_point()])
        bad = self.optimizer.gradients_are_bad() | ~watched.isfinite().all()
        self.optimizer.step(unless=bad)
        for buffer, old in zip(statistics, before):
            torch.where(bad, old, buffer, out=buffer)
        self.counters["loss_sum"] += torch.where(bad, 0, loss)
        self.counters["good_steps"] += ~bad
        self.counters["skipped"] += bad
        self.counters["skipped_in_a_row"].add_(1).mul_(bad)
        return loss

    def _changing(self) -> list[tuple[str, Tensor]]:
        """Every tensor that a step changes."""
        weights = list(self.task.named_parameters())
        moments = [
            (f"the {kind} of {name}", moment)
            for name, weight in weights
            for kind, moment in self.optimizer.moments(weight).items()
        ]
        buffers = [(f"the statistics of {name}", buffer) for name, buffer in self.task.named_buffers()]
        return [*weights, *moments, *buffers, *self.counters.items()]

    def values(self) -> Groups:
        return by_layer(self._changing())

    def snapshot(self) -> Callable[[], None]:
        restore_tensors = _snapshot(self.task, [tensor for _, tensor in self._changing()])
        scale = self.optimizer.scaler.state_dict()

        def restore() -> None:
            restore_tensors()
            self.optimizer.restore_scale(scale)

        return restore

    def state_dict(self) -> dict[str, Any]:
        return {**self.optimizer.state_dict(), "counters": self.counters, "micro_batch": self.micro_batch}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(saved)
        for name, counter in self.counters.items():
            counter.copy_(saved["counters"][name])
        if not self.task.settings.machine.micro_batch:  # BatchNorm's statistics depend on it, so it stays
            self.micro_batch = min(self.micro_batch, saved.get("micro_batch", self.micro_batch))


def _snapshot(network: nn.Module, tensors: list[Tensor]) -> Callable[[], None]:
    """A function that puts these tensors back, and drops the network's gradients."""
    copies = [tensor.detach().clone() for tensor in tensors]

    def restore() -> None:
        network.zero_grad()
        for tensor, copy in zip(tensors, copies):
            tensor.detach().copy_(copy)

    return restore
