"""One optimiser step. Its shapes are fixed and nothing in it waits for the host."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from p2v import distributed
from p2v.acceleration import Captured, compile_checked, reseed
from p2v.data.batches import Batch
from p2v.hardware import Hardware
from p2v.models.backbone import Backbone
from p2v.models.tokenizer import Tokenizer
from p2v.models.transformer import Block
from p2v.settings import Train
from p2v.tasks.task import Task
from p2v.training.muon import Muon

LOWEST_LEARNING_RATE = 1e-6


def learning_rate(train: Train, epoch: float) -> float:
    """Linear warm-up, then a cosine."""
    if epoch < train.warmup_epochs:
        height = epoch / train.warmup_epochs
    else:
        height = (1 + math.cos(math.pi * (epoch - train.warmup_epochs) / (train.epochs - train.warmup_epochs))) / 2
    lowest = min(LOWEST_LEARNING_RATE, train.learning_rate)
    return lowest + (train.learning_rate - lowest) * height


class Step:
    def __init__(self, task: Task, hardware: Hardware, steps_per_epoch: int) -> None:
        self.task, self.hardware, self.steps_per_epoch = task.to(hardware.device), hardware, steps_per_epoch
        self.micro_batch = task.settings.machine.micro_batch or (512 if hardware.cuda else 128)
        # What changes between steps lives in tensors, where a captured step sees it.
        self.rate = torch.zeros((), device=hardware.device)
        names = ("loss_sum", "good_steps", "skipped", "skipped_in_a_row")
        self.counters = {name: torch.zeros_like(self.rate) for name in names}
        self.counters["loss_scale"] = torch.full_like(self.rate, 2.0**14)
        self.optimizers = self._optimizers()
        self.network: nn.Module | None = None
        self.accelerate = hardware.cuda

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        train, hardware = self.task.settings.train, self.hardware
        weights = [weight for weight in self.task.parameters() if weight.requires_grad]
        optimizers: list[torch.optim.Optimizer] = []
        if train.optimizer == "muon":
            hidden = nn.ModuleList(module for module in self.task.modules() if isinstance(module, Backbone | Block))
            # Layers that read the three coordinates stay with AdamW, as do heads and vectors.
            matrices = [w for w in hidden.parameters() if w.ndim == 2 and w.shape[1] > 3 and w.requires_grad]
            dtype = torch.bfloat16 if hardware.precision == "bf16" else torch.float32
            optimizers.append(Muon(matrices, self.rate, train.weight_decay, dtype))
            weights = [weight for weight in weights if not any(weight is matrix for matrix in matrices)]
        self.fused = hardware.device.type != "mps"
        adamw = torch.optim.AdamW(weights, weight_decay=train.weight_decay, fused=self.fused, capturable=hardware.cuda)
        adamw.param_groups[0]["lr"] = self.rate
        return [*optimizers, adamw]

    def __call__(self, batch: Batch, number: int) -> None:
        """Step `number`, counted from 0. Its schedule and random draws depend on nothing else."""
        settings, epoch = self.task.settings, number / self.steps_per_epoch
        if not self.task.training:
            self.task.train()
        if self.task.before_step(epoch) or self.network is None:
            self._rebuild(batch)
        reseed(self.hardware.device, settings.seed, number, distributed.rank())
        self.rate.fill_(learning_rate(settings.train, epoch))
        self.update(batch)
        self.task.after_step(epoch)

    def _rebuild(self, batch: Batch) -> None:
        """Wrappers and captured steps are tied to the set of weights that train."""
        machine, first_time = self.task.settings.machine, self.network is None
        self.network = self.task.train()
        if self.accelerate and machine.compile:
            modules = [module for module in self.task.modules() if isinstance(module, Block | Tokenizer)]
            if distributed.size() > 1:  # the tokenizer's statistics need collectives
                modules = [module for module in modules if isinstance(module, Block)]
            if first_time or self.compiled:
                self.compiled: bool = compile_checked(modules, lambda: self._trial(batch), self.hardware.device)
        self.update: Any = self._update
        if distributed.size() > 1:
            # Buffers need no broadcast: every process computes the same global statistics.
            self.network = DistributedDataParallel(self.task, broadcast_buffers=False)
        elif self.accelerate and machine.capture:
            self.update = Captured(self._update, "training step", self._mutable_tensors)

    def _trial(self, batch: Batch) -> Tensor:
        """The loss and the gradient's norm, leaving no trace."""
        statistics = [buffer.clone() for buffer in self.task.buffers()]
        try:
            with self.hardware.autocast():
                loss = self.task(self._pieces(batch)[0])
            scale = 256.0 if self.hardware.precision == "fp16" else 1.0
            (loss * scale).backward()
            return torch.stack([loss.detach(), self._gradient_norm() / scale])
        finally:
            self.task.zero_grad()
            torch._foreach_copy_(list(self.task.buffers()), statistics)

    def _pieces(self, batch: Batch) -> list[Batch]:
        clouds = len(batch["points"])
        passes = max(1, min(math.ceil(clouds / self.micro_batch), clouds // 2))  # BatchNorm needs two
        return [dict(zip(batch, piece)) for piece in zip(*(rows.tensor_split(passes) for rows in batch.values()))]

    def _gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm([w.grad for w in self.task.parameters() if w.grad is not None])

    def _update(self, batch: Batch) -> Tensor:
        assert self.network is not None
        statistics = [buffer for buffer in self.task.buffers() if buffer.is_floating_point()]
        before = [buffer.clone() for buffer in statistics]
        scale = self.counters["loss_scale"] if self.hardware.precision == "fp16" else None
        pieces, total = self._pieces(batch), torch.zeros_like(self.rate)
        for piece in pieces:
            hold_back = isinstance(self.network, DistributedDataParallel) and piece is not pieces[-1]
            with self.network.no_sync() if hold_back else nullcontext():  # type: ignore[operator]
                with self.hardware.autocast():
                    loss = self.network(piece) * (len(piece["points"]) / len(batch["points"]))
                (loss if scale is None else loss * scale).backward()
            total += loss.detach()
        total = distributed.mean(total)

        # A non-finite batch must leave no trace: the optimisers skip it, and statistics go back.
        bad = ~(total + self._gradient_norm() + torch.cat(statistics).sum()).isfinite()
        for optimizer in self.optimizers:
            if self.fused or isinstance(optimizer, Muon):
                optimizer.found_inf, optimizer.grad_scale = bad.float(), scale  # type: ignore[attr-defined]
                optimizer.step()
            elif not bad:
                self._unscale(optimizer, scale)
                optimizer.step()
            optimizer.zero_grad()
        for buffer, old in zip(statistics, before):
            torch.where(bad, old, buffer, out=buffer)
        self._count(total, bad)
        return total

    @staticmethod
    def _unscale(optimizer: torch.optim.Optimizer, scale: Tensor | None) -> None:
        for weight in optimizer.param_groups[0]["params"]:
            if scale is not None and weight.grad is not None:
                weight.grad /= scale

    def _count(self, loss: Tensor, bad: Tensor) -> None:
        counters = self.counters
        counters["loss_sum"] += torch.where(bad, 0, loss)
        counters["good_steps"] += ~bad
        counters["skipped"] += bad
        counters["skipped_in_a_row"].add_(1).mul_(bad)
        # fp16: halve on overflow, and double over a thousand good steps.
        counters["loss_scale"].mul_(torch.where(bad, 0.5, 2**0.001)).clamp_(1, 2**24)

    def _mutable_tensors(self) -> list[Tensor]:
        moments = [t for optimizer in self.optimizers for state in optimizer.state.values() for t in state.values()]
        return [*self.task.parameters(), *self.task.buffers(), *moments, *self.counters.values()]

    def state_dict(self) -> dict[str, Any]:
        states = [optimizer.state_dict()["state"] for optimizer in self.optimizers]
        return {"optimizers": states, "counters": self.counters}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, saved["optimizers"]):
            # The groups stay this machine's own: the run may have moved to another device.
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
            for group in optimizer.param_groups:
                group["lr"] = self.rate
        for name, counter in self.counters.items():
            counter.copy_(saved["counters"][name])
