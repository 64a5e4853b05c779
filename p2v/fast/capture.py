"""CUDA graphs: a function's kernels, replayed with one launch. Each is checked, or steps aside with a notice."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from p2v.errors import first_line
from p2v.fast.agreement import Groups, require_agreement
from p2v.hardware import generator
from p2v.progress import notice

Inputs = dict[str, Tensor]
WARM_UP_CALLS = 3


class State:
    """What a function changes besides its result. By default, nothing."""

    def values(self) -> Groups:
        return {}

    def snapshot(self) -> Callable[[], None]:
        """A function that puts everything back as it is now."""
        return lambda: None


class Recorder:
    """One stream and one memory pool for all of a function's calls and graphs.

    Cached memory and cuBLAS workspaces belong to a stream, and dropping a graph frees its stream's
    workspace. So the stream is neither renewed, nor shared with another function.
    """

    def __init__(self) -> None:
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        caller = torch.cuda.current_stream()
        self.stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            caller.wait_stream(self.stream)

    def record(self, function: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """How to replay `function`, and the tensor that each replay fills."""
        gc.collect()  # an earlier run's graph must not be destroyed during this capture
        graph, random = torch.cuda.CUDAGraph(), generator(self.stream.device)
        spare = random.clone_state()
        try:
            # Thread-local, because a reader thread may be pinning memory.
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                output = function()
        except Exception as error:
            # A broken capture leaves the generator and the allocator in capture mode, where no memory is released.
            random.graphsafe_set_state(spare)
            with suppress(Exception):  # a private call, which must not hide the cause
                torch._C._cuda_endAllocateToPool(self.stream.device.index, self.pool)
            raise error.__context__ or error from None  # ending a broken capture fails too, and hides the cause
        return graph.replay, output


@dataclass
class _Graph:
    inputs: Inputs
    replay: Callable[[], None]
    output: Tensor


class Captured:
    """Calls `function` as it is a few times for each shape of input, and from then on replays it."""

    def __init__(self, function: Callable[[Inputs], Tensor], name: str, state: State | None = None) -> None:
        self.function, self.name, self.state = function, name, state or State()
        self.recorder, self.failed = Recorder(), False
        self.calls: Counter[Any] = Counter()
        self.graphs: dict[Any, _Graph] = {}

    def __call__(self, inputs: Inputs) -> Tensor:
        shapes = tuple((name, tensor.shape) for name, tensor in inputs.items())
        if graph := self.graphs.get(shapes):
            for name, tensor in inputs.items():
                graph.inputs[name].copy_(tensor)
            graph.replay()
            return graph.output.clone()
        self.calls[shapes] += 1
        with self.recorder.on_own_stream():
            if self.failed or self.calls[shapes] <= WARM_UP_CALLS:
                return self.function(inputs)
            return self._capture(shapes, {name: tensor.clone() for name, tensor in inputs.items()})

    def _capture(self, shapes: Any, inputs: Inputs) -> Tensor:
        """Make the real call as written, then repeat it as a replay from the same state, to compare."""
        random = generator(next(iter(inputs.values())).device)
        start, go_back = self.state.values(), self._snapshot(random)
        result = self.function(inputs)
        changes, go_on = self._changes(start), self._snapshot(random)
        try:
            replay, output = self.recorder.record(lambda: self.function(inputs))
            go_back()
            replay()
            require_agreement({"its result": output.float()}, {"its result": result.float()})
            require_agreement(self._changes(start), changes)
            self.graphs[shapes] = _Graph(inputs, replay, output)
        except Exception as error:
            self.failed = True
            self.graphs.clear()  # their workspace goes with the broken graph
            notice(f"The {self.name} is not captured, so this is slower: {first_line(error)}.")
        go_on()
        return result

    def _changes(self, start: Groups) -> Groups:
        return {name: values - start[name] for name, values in self.state.values().items() if name in start}

    def _snapshot(self, random: torch.Generator) -> Callable[[], None]:
        restore_state, draws = self.state.snapshot(), random.get_state()

        def restore() -> None:
            random.set_state(draws)
            restore_state()

        return restore


class CapturedPrediction:
    """Captures a function of a view. Batches are padded to a power of two, so few graphs serve all."""

    def __init__(self) -> None:
        self.captured: Captured | None = None

    def __call__(self, function: Callable[[Inputs], Tensor], seen: Inputs) -> Tensor:
        self.captured = self.captured or Captured(function, "prediction")
        points = seen["points"]
        # A captured call reuses its tensors, so they must outlive a caller's inference mode.
        with torch.inference_mode(False), torch.no_grad():
            rows = torch.arange(1 << (len(points) - 1).bit_length(), device=points.device) % len(points)
            return self.captured({name: tensor[rows] for name, tensor in seen.items()})[: len(points)]
