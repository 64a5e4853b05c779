"""Compiled modules and CUDA graphs. Each is checked against the plain path, or steps aside with a notice."""

import gc
import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from p2v import distributed
from p2v.errors import first_line
from p2v.progress import notice

Inputs = dict[str, Tensor]
WARM_UP_CALLS = 3


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator


def reseed(device: torch.device, *keys: int) -> None:
    seed = int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0])
    if device.type == "mps":
        torch.mps.manual_seed(seed)
    _generator(device).manual_seed(seed)


def _require_close(fast: Tensor, plain: Tensor) -> None:
    # Loose enough for half precision and other dropout draws; a fault is off by far more.
    if plain.isfinite().all() and not torch.allclose(fast, plain, rtol=0.2, atol=0.02):
        raise RuntimeError("it disagrees with the plain path")


def compile_checked(modules: Sequence[nn.Module], trial: Callable[[], Tensor], device: torch.device) -> bool:
    """Compile `modules` in place, and keep that if `trial` gives the same result as without."""
    notice("Compiling. This takes a minute or two the first time.")
    reseed(device, 0)
    with uncompiled(True):
        plain = trial()
    reason = ""
    try:
        torch._dynamo.config.recompile_limit = 256  # blocks serve in several roles, and in many runs of a study
        # Otherwise the backward pass of fp32 statistics is traced in half precision.
        importlib.import_module("torch._functorch.config").backward_pass_autocast = "off"  # type: ignore[attr-defined]
        for module in modules:
            module.compile(dynamic=False)
        reseed(device, 0)
        _require_close(trial(), plain)
    except Exception as error:  # no Triton, no C compiler, or an old card
        reason = first_line(error)
    if not distributed.anyone(bool(reason)):
        return True
    for module in modules:
        module._compiled_call_impl = None
    notice(f"Compilation is off, so this is slower: {reason or 'it failed in another process'}")
    return False


def uncompiled(needed: bool) -> AbstractContextManager[Any]:
    """Run compiled modules as written: evaluation has too many shapes to be worth compiling."""
    return torch.compiler.set_stance("force_eager") if needed else nullcontext()


def record(function: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
    """A CUDA graph of `function`: how to replay it, and the tensor that each replay fills."""
    gc.collect()  # an earlier run's graph must not be destroyed during this capture
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    generator = _generator(stream.device)
    spare = generator.clone_state()
    try:
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # a reader thread may be pinning memory
            output = function()
    except Exception:  # a broken capture leaves its stream current, and the generator in capture mode
        torch.cuda.set_stream(stream)
        generator.graphsafe_set_state(spare)
        raise
    return graph.replay, output


def on_side_stream(function: Callable[[], Tensor]) -> Tensor:
    """Libraries set up their workspaces per stream, which must not happen during capture."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        output = function()
    torch.cuda.synchronize()
    return output


class Captured:
    """Calls `function` as it is a few times, and then replays its kernels with one launch.

    `state` lists the tensors that the function changes. Inputs of other shapes run as written.
    """

    def __init__(
        self, function: Callable[[Inputs], Tensor], name: str, state: Callable[[], list[Tensor]] = list
    ) -> None:
        self.function, self.name, self.state = function, name, state
        self.inputs: Inputs = {}
        self.calls, self.failed = 0, False
        self.replay: Callable[[], None] | None = None

    def __call__(self, inputs: Inputs) -> Tensor:
        if not self._fits(inputs) and self.replay is None:
            self.inputs, self.calls = {name: torch.empty_like(tensor) for name, tensor in inputs.items()}, 0
        if self.failed or not self._fits(inputs):
            return self.function(inputs)
        self.calls += 1
        if self.calls <= WARM_UP_CALLS:
            return on_side_stream(lambda: self.function(inputs))
        for name, tensor in inputs.items():
            self.inputs[name].copy_(tensor)
        if self.replay is None:
            return self._capture()
        self.replay()
        return self.output.clone()

    def _fits(self, inputs: Inputs) -> bool:
        return {k: v.shape for k, v in inputs.items()} == {k: v.shape for k, v in self.inputs.items()}

    def _capture(self) -> Tensor:
        """Make the real call as written, then repeat it as a replay from the same state, to compare."""
        generator = _generator(next(iter(self.inputs.values())).device)
        before = self._snapshot(generator)
        plain = self.function(self.inputs)
        after = self._snapshot(generator)
        try:
            replay, self.output = record(lambda: self.function(self.inputs))
            before()
            replay()
            _require_close(self.output, plain)
            self.replay = replay
        except Exception as error:
            self.failed = True
            notice(f"The {self.name} is not captured, so this is slower: {first_line(error)}")
        after()
        return plain

    def _snapshot(self, generator: torch.Generator) -> Callable[[], None]:
        copies, random_state = [tensor.detach().clone() for tensor in self.state()], generator.get_state()

        def restore() -> None:
            generator.set_state(random_state)
            for tensor, copy in zip(self.state(), copies):
                tensor.detach().copy_(copy)
                tensor.grad = None  # a failed capture may leave some behind

        return restore
