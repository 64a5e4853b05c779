"""Running a trained network on batch after batch.

Cores share a small operation badly, and worse while other processes read files. So on a CPU a batch is split into
lanes, which run side by side with a share of the cores each.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from p2v.fast.linear import Packed, frozen
from p2v.hardware import Hardware

MOST_LANES = 4  # more would wait for Python's lock
LEAST_CLOUDS = 4  # in a lane


class Stream:
    """No weight may change while it is open. A network with hooks needs `in_order`."""

    def __init__(self, hardware: Hardware, in_order: bool) -> None:
        self.hardware, self._threads = hardware, torch.get_num_threads()
        most = 1 if in_order or hardware.device.type != "cpu" else MOST_LANES
        self.lanes = max(lanes for lanes in range(1, most + 1) if self._threads % lanes == 0)
        self.batch_size = 128 if hardware.cuda else 32 * self.lanes
        self._pool = ThreadPoolExecutor(self.lanes, "lane", torch.set_num_threads, (self._threads // self.lanes,))
        self._packed: Packed = {}
        self._has_split = False

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *error: Any) -> None:
        self._pool.shutdown()
        if self._has_split:  # a lane has also changed the number that new threads begin with
            torch.set_num_threads(self._threads)

    def rows[Row](self, compute: Callable[[slice], Iterable[Row]], clouds: int) -> list[Row]:
        """All that `compute` gives for the slices of a batch."""

        def run(part: slice) -> list[Row]:
            with frozen(self._packed), self.hardware.autocast():
                return list(compute(part))

        if self.lanes == 1 or clouds < self.lanes * LEAST_CLOUDS:
            return run(slice(clouds))
        self._has_split = True
        parts = [slice(clouds * lane // self.lanes, clouds * (lane + 1) // self.lanes) for lane in range(self.lanes)]
        return [row for rows in self._pool.map(run, parts) for row in rows]
