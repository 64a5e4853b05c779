"""The CUDA path, as far as a CPU can check it. test_on_cuda.py does the rest on a card."""

import logging
import os
import subprocess
import sys

import pytest
import torch
from helpers import EVERY_TASK, ROOT, TOY_SCHEMA, toy_batch, toy_settings
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from p2v import acceleration, hardware, tasks
from p2v.geometry import dispatch, sampling
from p2v.hardware import Hardware
from p2v.training.step import Step

CPU = Hardware(torch.device("cpu"), "fp32")


@pytest.fixture
def no_host_shortcuts(monkeypatch, caplog):
    monkeypatch.setattr(hardware, "HOST_DEVICES", ())
    caplog.set_level(logging.INFO, "p2v")
    yield
    torch._dynamo.reset()


@pytest.mark.parametrize("name", EVERY_TASK)
def test_a_step_never_waits_for_the_host(name, monkeypatch):
    """On the meta device, reading a value, a data-dependent shape and a stray CPU tensor all fail."""
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_, **__: None)
    fused = torch._fused_adamw_  # its meta kernel lacks the overload for a learning rate in a tensor
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *args, **options: fused(*args, **{**options, "lr": 1.0}))
    task = tasks.build(toy_settings(name, train__frozen_epochs=1, machine__micro_batch=4), TOY_SCHEMA)
    step = Step(task, Hardware(torch.device("meta"), "fp32"), 1)
    for number in range(2):
        step({key: tensor.to("meta") for key, tensor in toy_batch().items()}, number)
    assert step.optimizers[-1].state[task.backbone.encoder.blocks[0].norm1.weight]["exp_avg"].is_meta


@pytest.mark.parametrize("name", EVERY_TASK)
def test_the_loss_compiles_without_graph_breaks(name, no_host_shortcuts):
    task = tasks.build(toy_settings(name, data__points=10), TOY_SCHEMA)
    losses = []
    for function in (task, torch.compile(task, fullgraph=True, backend="eager")):
        torch.manual_seed(0)
        losses.append(function(toy_batch(points=12)))
        losses[-1].backward()
    torch.testing.assert_close(*losses)


class Tape(TorchDispatchMode):
    """A CUDA graph in miniature: operators are replayed on the same tensors, and no Python runs again."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a value"
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "aten":
            self.calls.append(
                (
                    operator,
                    *tree_map(lambda x: x.detach() if torch.is_tensor(x) else x, (args, kwargs or {}, result)),
                )
            )
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            fresh = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh)):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def taped(monkeypatch, no_host_shortcuts):
    tapes, steps = [], []

    def record(function):
        state = [tensor.detach() for tensor in steps[-1]._mutable_tensors()]
        before = [tensor.clone() for tensor in state]
        with Tape() as tape:
            output = function()
        torch._foreach_copy_(state, before)  # a real capture runs nothing
        tapes.append(tape)
        return tape.replay, output

    monkeypatch.setattr(acceleration, "record", record)
    monkeypatch.setattr(acceleration, "on_side_stream", lambda function: function())
    return tapes, steps


def train(settings, accelerate, steps, numbers=range(14), saved=None):
    task = tasks.build(settings, TOY_SCHEMA)
    steps.append(Step(task, CPU, 1))
    steps[-1].accelerate = accelerate
    if saved:
        task.load_state_dict(saved.task.state_dict())
        steps[-1].load_state_dict(saved.state_dict())
    for number in numbers:
        steps[-1](toy_batch(seed=number), number)
    return steps[-1]


@pytest.mark.parametrize("name", EVERY_TASK)
def test_replayed_steps_follow_schedules_masks_unfreezing_and_resuming(name, taped, caplog):
    tapes, steps = taped
    settings = toy_settings(name, machine__compile=False).resized(20).replace({"train.frozen_epochs": 6})
    plain = train(settings, False, steps, range(18))
    replayed = train(settings, True, steps, range(12, 18), saved=train(settings, True, steps, range(12)))
    assert len(tapes) == 3 and "not captured" not in caplog.text
    torch.testing.assert_close(replayed.task.state_dict(), plain.task.state_dict(), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("fault", ["raises", "wrong"])
def test_a_failed_capture_steps_aside_and_changes_nothing(fault, taped, monkeypatch, caplog):
    def record(function):
        function()
        if fault == "raises":
            raise RuntimeError("operation not permitted when stream is capturing")
        return lambda: None, torch.tensor(1e3)

    monkeypatch.setattr(acceleration, "record", record)
    settings = toy_settings("point2vec", machine__compile=False)
    plain, fallen_back = (train(settings, accelerate, [], range(6)) for accelerate in (False, True))
    assert caplog.text.count("not captured") == 1
    torch.testing.assert_close(fallen_back.task.state_dict(), plain.task.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("compiler", ["works", "missing", "wrong"])
def test_compiled_blocks_are_checked_at_start_up(compiler, no_host_shortcuts, monkeypatch, caplog):
    graphs = []

    def backend(graph, inputs):
        if compiler == "missing":
            raise RuntimeError("Failed to find C compiler")
        graphs.append(graph)
        return graph if compiler == "works" else lambda *args: [output * 0 for output in graph(*args)]

    real = torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, **options: real(function, backend=backend, fullgraph=True, **options),
    )
    settings = toy_settings("point2vec", machine__capture=False, model__depth=6)
    plain, compiled = (train(settings, accelerate, [], range(3)) for accelerate in (False, True))
    assert caplog.text.count("Compilation is off") == (compiler != "works")
    assert len(graphs) <= 9  # by role, not by block
    torch.testing.assert_close(compiled.task.state_dict(), plain.task.state_dict(), atol=1e-5, rtol=1e-4)


def test_a_kernel_that_cannot_run_steps_aside(no_host_shortcuts, monkeypatch, caplog):
    monkeypatch.setattr(dispatch, "KERNEL_DEVICES", ("cpu",))
    monkeypatch.setattr(dispatch, "_failed", set())
    monkeypatch.setitem(sys.modules, "p2v.geometry.kernels", None)
    points, start = torch.randn(2, 50, 3), torch.tensor([0, 1])
    for count in (5, 6):
        expected = sampling.farthest_points_plain(points, count, start)
        assert torch.equal(sampling.farthest_points(points, count, start), expected)
    assert caplog.text.count("kernel is off") == 1


INTERPRETED = """
import torch, oracle
from p2v import hardware
from p2v.geometry import dispatch, grouping, sampling
hardware.HOST_DEVICES, dispatch.KERNEL_DEVICES = (), ("cpu",)
torch.manual_seed(0)
for size in (37, 64):
    points, start = torch.randn(2, size, 3), torch.tensor([5, 0])
    points[1, 10:] = points[1, 3]
    assert sampling.farthest_points(points, 12, start).tolist() == [*map(oracle.farthest, points, (12, 12), start)]
    ours, plain = grouping.patches_around(points[:, :4], points, 5), oracle.patches(points, points[:, :4], 5)
    torch.testing.assert_close(ours.norm(dim=3).sort().values, plain.norm(dim=3).sort().values)
    assert sampling.farthest_points(points * torch.nan, 12, start).max() < size
assert not dispatch._failed and dispatch._verified.cache_info().currsize == 4
"""


def test_kernels_match_the_oracle_when_interpreted():
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": str(ROOT / "tests")}
    result = subprocess.run([sys.executable, "-c", INTERPRETED], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("capability", [75, 80, 90])
@pytest.mark.parametrize(
    ("name", "size", "count"), [("farthest", 8192, 1024), ("nearest", 2048, 32), ("nearest", 128, 3)]
)
def test_kernels_build_for_real_cards(name, size, count, capability):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from p2v.geometry import kernels

    kernel, constants = getattr(kernels, f"{name}_kernel"), kernels.launch_options(size, count)
    options = {"num_warps": constants.pop("num_warps")}
    types = {
        "points": "*fp32",
        "queries": "*fp32",
        "starts": "*i64",
        "picks": "*i64",
        **dict.fromkeys(constants, "constexpr"),
    }
    source = triton.compiler.ASTSource(kernel, {key: types.get(key, "i32") for key in kernel.arg_names}, constants)
    assert triton.compile(source, GPUTarget("cuda", capability, 32), options).asm["cubin"]
