"""Running a model over some of a store's shapes."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from p2v import distributed
from p2v.data.batches import Batch, in_order, width_of
from p2v.data.schema import Schema
from p2v.data.splits import Subset
from p2v.data.store import Store
from p2v.data.views import for_whole_shapes, view
from p2v.hardware import Hardware
from p2v.progress import track
from p2v.settings import Data

MAX_KEPT_POINTS = 2**23


class Scorer:
    def __init__(self, data: Data, schema: Schema) -> None:
        self.data, self.schema = data, schema
        self._kept: dict[tuple[Store, bytes], list[Batch]] = {}

    @torch.no_grad()
    def per_shape(
        self, shapes: Subset, hardware: Hardware, compute: Callable[[Batch], Tensor], whole: bool = False
    ) -> Tensor:
        """A row per shape, in order, from its view. Each is computed once, by one of the processes.

        With `whole`, the view also has all of each cloud's points as `cloud`, and their `parts`.
        """
        mine = shapes[np.array_split(np.arange(len(shapes)), distributed.size())[distributed.rank()]]
        rows = []
        with track("Scoring", len(mine), "clouds") as advance, hardware.autocast():
            for seen in self._whole_views(mine, hardware) if whole else self._views(mine, hardware):
                rows.append(_within_memory(compute, seen))
                advance(len(rows[-1]), "")
        return torch.cat([row for share in distributed.gather([row.cpu() for row in rows]) for row in share])

    def _whole_views(self, shapes: Subset, hardware: Hardware) -> Iterator[Batch]:
        for batch in in_order(shapes, self.data.points, None, hardware.device):
            yield {**view(batch, self.data, self.schema), "cloud": batch["points"]}

    def _views(self, shapes: Subset, hardware: Hardware) -> Iterator[Batch]:
        """Every epoch scores the same views, so they stay on the device unless there are many."""
        key, kept = (shapes.store, shapes.rows.tobytes()), []
        if key in self._kept:
            yield from self._kept[key]
            return
        for batch in in_order(shapes, self.data.points, width_of(self.data, self.schema.pool), hardware.device):
            seen = for_whole_shapes(view(batch, self.data, self.schema))
            kept += [seen] if len(shapes) * self.data.points <= MAX_KEPT_POINTS else []
            yield seen
        if kept:
            self._kept[key] = kept


def _within_memory(compute: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
    try:
        return compute(batch)
    except torch.OutOfMemoryError:
        if len(batch["points"]) == 1:
            raise
    halves = zip(*(rows.tensor_split(2) for rows in batch.values()))
    return torch.cat([_within_memory(compute, dict(zip(batch, half))) for half in halves])
