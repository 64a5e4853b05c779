"""What the training loop asks of a task."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from p2v import distributed
from p2v.data.batches import Batch, in_order
from p2v.data.splits import Shapes, Splits
from p2v.data.store import Schema, Store
from p2v.data.views import fixed_sample, training_view
from p2v.hardware import Hardware
from p2v.models.backbone import Backbone
from p2v.progress import track
from p2v.settings import Settings

Metrics = dict[str, Any]
Points = Literal["all", "pool", "sample"]  # what is needed of a stored cloud; "sample" is its `fixed_sample`
MAX_KEPT_POINTS = 2**24


class Task(nn.Module):
    headline = ""  # the metric that results lead with

    def __init__(self, settings: Settings, schema: Schema) -> None:
        super().__init__()
        self.settings, self.schema = settings, schema
        self.backbone = Backbone(settings.model)
        self._encoder_trains = True
        self._samples: dict[tuple[Store, bytes], list[Batch]] = {}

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
        self, shapes: Shapes, hardware: Hardware, compute: Callable[[Batch], Tensor], points: Points = "pool"
    ) -> Tensor:
        """One row per shape, in order. Each shape is computed once, by one of the processes."""
        self.eval()
        mine = shapes[np.array_split(np.arange(len(shapes)), distributed.size())[distributed.rank()]]
        limit = None if points == "all" else self.schema.pool
        batches: Iterable[Batch] = in_order(mine, self.settings.data.points, limit, hardware.device)
        if points == "sample" and len(mine) * self.settings.data.points <= MAX_KEPT_POINTS:
            batches = self._sampled_once(mine, batches)
        rows = []
        with track("Scoring", len(mine), "clouds") as advance, hardware.autocast():
            for batch in batches:
                rows.append(_within_memory(compute, batch))
                advance(len(rows[-1]), "")
        return torch.cat([row for share in distributed.gather([row.cpu() for row in rows]) for row in share])

    def _sampled_once(self, shapes: Shapes, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Every epoch scores the same samples, so they stay on the device."""
        key, kept = (shapes.store, shapes.rows.tobytes()), []
        for batch in self._samples.get(key, batches):
            kept.append({**batch, "points": fixed_sample(batch, self.settings.data).float().contiguous()})
            yield kept[-1]
        self._samples[key] = kept


def _within_memory(compute: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
    try:
        return compute(batch)
    except torch.OutOfMemoryError:
        if len(batch["points"]) == 1:
            raise
    halves = zip(*(rows.tensor_split(2) for rows in batch.values()))
    return torch.cat([_within_memory(compute, dict(zip(batch, half))) for half in halves])
