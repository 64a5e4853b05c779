"""Clouds as batches on the device. The order of training batches depends on the seed and step alone."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from p2v import distributed
from p2v.data.files.ordering import fixed_draws
from p2v.data.files.values import width as values_width
from p2v.data.schema import Schema
from p2v.data.splits import Subset
from p2v.errors import P2VError
from p2v.geometry.alignment import own_axes
from p2v.settings import Data, Settings

# points (B, W, 3); count (B,) of points before they start to repeat; label (B,); metres (B,) in the unit
# sphere's radius; parts (B, W), values (B, W, F) and number (B,) if the data has them
Batch = dict[str, Tensor]


def width_of(data: Data, pool: int) -> int:
    """How many of a cloud's points a model's sample is chosen from."""
    return max(data.points, pool)


def densify(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A sparse cloud filled in to `count` points, and the original point that each one stems from.

    New points lie 20 to 60% of the way to one of the 12 nearest. Shorter steps leave clumps, which
    look like nothing that a model has seen.
    """
    size = len(points)
    parents = np.arange(count) % size
    new = parents[size:]
    exact = points.astype(np.float64)
    nearest = np.argsort(np.square(exact).sum(1) - 2 * exact[: count - size] @ exact.T)[:, 1:13]
    pick, along = fixed_draws(2, count - size)
    towards = nearest[new, (pick * 12).astype(int)]
    added = points[new] + (points[towards] - points[new]) * (0.2 + 0.4 * along[:, None]).astype(np.float32)
    return np.concatenate([points, added]), parents


def collate(clouds: Sequence[dict[str, np.ndarray]], metres: Any, minimum: int, width: int = 0) -> Batch:
    """Clouds of any sizes as one array: filled in up to `minimum` points, then repeated up to the width."""
    counts = [max(len(cloud["points"]), minimum) for cloud in clouds]
    width = width or max(counts)
    arrays = {name: np.empty((len(clouds), width, *own.shape[1:]), own.dtype) for name, own in clouds[0].items()}
    for row, cloud in enumerate(clouds):
        if len(cloud["points"]) < minimum:
            points, parents = densify(cloud["points"], minimum)
            cloud = {**{name: own[parents] for name, own in cloud.items()}, "points": points}
        for name, own in cloud.items():
            arrays[name][row] = own if len(own) == width else own[np.arange(width) % len(own)]
    arrays |= {"count": np.array(counts), "metres": np.array(metres, np.float32)}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def read(shapes: Subset, minimum: int, limit: int | None, width: int = 0) -> Batch:
    store = shapes.store
    batch = collate([store.cloud(row, limit) for row in shapes.rows], store.metres[shapes.rows], minimum, width)
    numbers = {} if store.numbers is None else {"number": torch.from_numpy(shapes.numbers).float()}
    return {**batch, **numbers, "label": torch.from_numpy(shapes.labels)}


def axes_of(batch: Batch, data: Data, schema: Schema) -> Tensor:
    """(B, 3, 3): each cloud's own axes, from points that no draw and no batch changes."""
    points = batch["points"][:, : data.points]
    points = points.double() if points.device.type == "cpu" else points
    return own_axes(points - points.mean(1, keepdim=True), upright=schema.orientation == "upright")


def to_device(batch: Batch, device: torch.device) -> Batch:
    return {name: tensor.to(device, non_blocking=device.type == "cuda") for name, tensor in batch.items()}


def in_order(shapes: Subset, minimum: int, limit: int | None, device: torch.device) -> Iterator[Batch]:
    """Batches for scoring. `stored` counts each cloud's own points, before any are filled in."""
    sizes = shapes.store.sizes[shapes.rows]
    size = max(1, min(128 if device.type == "cuda" else 32, 2**20 // (limit or int(sizes.max(initial=1)))))
    for start in range(0, len(shapes), size):
        span = slice(start, start + size)
        yield to_device({**read(shapes[span], minimum, limit), "stored": torch.from_numpy(sizes[span])}, device)


def steps_per_epoch(shapes: int, batch_size: int) -> int:
    """The last, partial batch is left out; each epoch leaves out other shapes."""
    return max(1, shapes // batch_size)


class Feeder:
    """This process's share of each training batch: from the device if the data fits, else read ahead."""

    def __init__(self, shapes: Subset, settings: Settings, device: torch.device) -> None:
        self.shapes, self.device, self.seed = shapes, device, settings.seed
        wanted, processes = settings.train.batch_size, distributed.size()
        if wanted % processes:
            raise P2VError(f"The batch of {wanted} cannot be shared by {processes} processes. Change --batch-size.")
        self.batch_size = min(wanted, -(-max(len(shapes), 2) // processes) * processes)
        self.steps_per_epoch = steps_per_epoch(len(shapes), wanted)
        self.data, self.points = settings.data, settings.data.points
        self.width = width_of(settings.data, min(shapes.store.schema.pool, int(shapes.store.sizes[shapes.rows].max())))
        budget = settings.machine.resident_gb * 1e9 or (
            torch.cuda.mem_get_info(device)[0] / 3 if device.type == "cuda" else 2e9
        )
        point_bytes = 4 * (3 + (shapes.store.parts is not None) + values_width(tuple(shapes.store.schema.use)))
        fits = len(shapes) * self.width * point_bytes <= budget
        self.resident = self._load() if fits else None

    def _read(self, index: np.ndarray | slice) -> Batch:
        return read(self.shapes[index], self.points, self.width, self.width)

    def _load(self) -> Batch:
        whole = {
            name: tensor.new_empty(len(self.shapes), *tensor.shape[1:], device=self.device)
            for name, tensor in self._read(slice(1)).items()
        }
        for start in range(0, len(self.shapes), 1024):
            for name, tensor in self._read(slice(start, start + 1024)).items():
                whole[name][start : start + 1024] = tensor
        if (schema := self.shapes.store.schema).needs_posing:  # once, and not at every step
            pieces = whole["points"].split(32)
            whole["axes"] = torch.cat([axes_of({"points": piece}, self.data, schema) for piece in pieces])
        return whole

    def _epochs(self, first_step: int) -> Iterator[np.ndarray]:
        """Per epoch, (steps, clouds) positions in `shapes`."""
        epoch, skipped = divmod(first_step, self.steps_per_epoch)
        while True:
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.shapes))
            order = np.resize(order, (self.steps_per_epoch, distributed.size(), self.batch_size // distributed.size()))
            yield order[skipped:, distributed.rank()]
            epoch, skipped = epoch + 1, 0

    def batches(self, first_step: int) -> Iterator[Batch]:
        if self.resident is not None:
            for order in self._epochs(first_step):
                for index in torch.from_numpy(order).to(self.device):
                    yield {name: tensor.index_select(0, index) for name, tensor in self.resident.items()}
        with ThreadPoolExecutor(1) as reader:
            reads = (reader.submit(self._fetch, index) for order in self._epochs(first_step) for index in order)
            ready = next(reads)
            for ahead in reads:
                yield to_device(ready.result(), self.device)
                ready = ahead

    def _fetch(self, index: np.ndarray) -> Batch:
        pin = self.device.type == "cuda"
        return {name: tensor.pin_memory() if pin else tensor for name, tensor in self._read(index).items()}
