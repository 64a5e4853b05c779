"""What the training loop asks of a task."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from p2v import distributed
from p2v.data.batches import Batch, read, to_device
from p2v.data.splits import Shapes, Splits
from p2v.data.store import Schema
from p2v.data.views import training_view
from p2v.hardware import Hardware
from p2v.models.backbone import Backbone
from p2v.progress import track
from p2v.settings import Settings

Metrics = dict[str, Any]


class Task(nn.Module):
    headline = ""  # the metric that results lead with

    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__()
        self.settings, self.schema = settings, schema
        self.backbone = Backbone(settings.model)
        self._encoder_trains = True

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(training_view(batch, self.settings.data, self.settings.augment))

    def loss(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def score(self, shapes: Shapes, hardware: Hardware, votes: int = 1) -> Metrics:
        raise NotImplementedError

    def evaluate(self, data: Splits, hardware: Hardware, final: bool) -> Metrics:
        """Scores on the test split. A `validation` score, if there is one, chooses the epoch to keep."""
        metrics = self.score(data.test, hardware, self.settings.eval.votes if final else 1) if data.test else {}
        if data.val:
            metrics["validation"] = self.score(data.val, hardware)[self.headline]
        return metrics

    def remark(self, metrics: Metrics) -> str:
        """A line worth showing after an evaluation, if any."""
        return ""

    def before_step(self, epoch: float) -> bool:
        """Freeze or unfreeze the Transformer. True if that changed which weights train."""
        trains = epoch >= self.settings.train.frozen_epochs
        changed, self._encoder_trains = trains != self._encoder_trains, trains
        if changed:
            self.backbone.encoder.requires_grad_(trains)
        return changed

    def after_step(self, epoch: float) -> None:
        pass

    def adopt(self, backbone_weights: dict[str, Tensor]) -> None:
        """Start from another model's backbone."""
        self.backbone.load_state_dict(backbone_weights)

    @torch.no_grad()
    def over(
        self, shapes: Shapes, hardware: Hardware, compute: Callable[[Batch], Tensor], all_points: bool = False
    ) -> Tensor:
        """One row per shape, in order. Each shape is computed once, by one of the processes."""
        self.eval()
        mine = np.array_split(np.arange(len(shapes)), distributed.size())[distributed.rank()]
        limit = None if all_points else self.schema.pool
        widest = limit or int(shapes.store.sizes[shapes.rows].max())
        size = max(1, min(128 if hardware.cuda else 32, 2**20 // widest))
        rows = []
        with track("Scoring", len(mine), "clouds") as advance, hardware.autocast():
            for start in range(0, len(mine), size):
                part = shapes[mine[start : start + size]]
                batch = read(part, self.settings.data.points, limit)
                if all_points:
                    batch["stored"] = torch.from_numpy(shapes.store.sizes[part.rows])
                rows.append(compute(to_device(batch, hardware.device)))
                advance(len(part), "")
        return torch.cat([row for share in distributed.gather([row.cpu() for row in rows]) for row in share])
