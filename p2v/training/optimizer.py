"""From gradients to new weights: the schedule, AdamW and Muon, and loss scaling for fp16."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from p2v.hardware import Hardware
from p2v.models.backbone import Backbone
from p2v.models.transformer import Block
from p2v.settings import Train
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


class Optimizer:
    def __init__(self, network: nn.Module, train: Train, hardware: Hardware) -> None:
        self.hardware = hardware
        self.rate = torch.zeros((), device=hardware.device)  # a tensor, so that a captured step sees it change
        self.scaler = torch.amp.GradScaler(hardware.device.type, 2.0**14, enabled=hardware.precision == "fp16")
        self.scaler.scale(self.rate)  # creates its tensors now, and not inside a step
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        self.members: list[torch.optim.Optimizer] = []
        if train.optimizer == "muon":
            hidden = nn.ModuleList(module for module in network.modules() if isinstance(module, Backbone | Block))
            # Layers that read the points themselves stay with AdamW, as do heads and vectors.
            inner = [w for name, w in hidden.named_parameters() if not name.endswith("lift.weight")]
            matrices = [w for w in inner if w.ndim == 2 and w.shape[1] > 3 and w.requires_grad]
            dtype = torch.bfloat16 if hardware.precision == "bf16" else torch.float32
            self.members.append(Muon(matrices, self.rate, train.weight_decay, dtype))
            weights = [weight for weight in weights if not any(weight is matrix for matrix in matrices)]
        groups: list[dict[str, Any]] = [{"params": [w for w in weights if w.ndim > 1 or train.decay_vectors]}]
        if not train.decay_vectors:
            groups.append({"params": [w for w in weights if w.ndim <= 1], "weight_decay": 0.0})
        self.fused = hardware.device.type != "mps"
        self.members.append(torch.optim.AdamW(groups, weight_decay=train.weight_decay, fused=self.fused))
        self._set("lr", self.rate)

    def _set(self, key: str, value: Any) -> None:
        for member in self.members:
            for group in member.param_groups:
                group[key] = value

    def gradients_are_bad(self) -> Tensor:
        """Undo the loss scale, and tell whether anything is not finite."""
        for member in self.members:
            self.scaler.unscale_(member)
        weights = [weight for member in self.members for group in member.param_groups for weight in group["params"]]
        return ~nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None]).isfinite()

    def step(self, unless: Tensor) -> None:
        """`GradScaler.step` skips only in fp16 and only for gradients, so this sets its flag for the optimisers."""
        # Fused AdamW runs the same either way, but warns if this is set outside a capture.
        self._set("capturable", self.hardware.cuda and torch.cuda.is_current_stream_capturing())
        for member in self.members:
            if self.fused:
                member.found_inf = unless.float()  # type: ignore[attr-defined]
            if self.fused or not unless:
                member.step()
            member.zero_grad()
        self.scaler.update()

    def moments(self, weight: Tensor) -> dict[str, Tensor]:
        return {key: value for member in self.members for key, value in member.state.get(weight, {}).items()}

    def restore_scale(self, saved: dict[str, Any]) -> None:
        """Also ends a step that was broken off."""
        if saved:
            self.scaler.update(saved["scale"])
            self.scaler.load_state_dict(saved)

    def state_dict(self) -> dict[str, Any]:
        states = [member.state_dict()["state"] for member in self.members]
        return {"optimizers": states, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for member, state in zip(self.members, saved["optimizers"]):
            # The groups stay this machine's own: the run may have moved to another device.
            member.load_state_dict({**member.state_dict(), "state": state})
        self._set("lr", self.rate)
        self.restore_scale(saved.get("scaler", {}))
